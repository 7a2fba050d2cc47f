"""A `Config` from a preset or a YAML file, and dotted keys on top of it."""

import ast
import dataclasses
import difflib
import inspect
import os
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import jsonargparse
import yaml

from gpt1_jax.config import DROPOUT_KEYS, Config, as_tuple, dotted, nested, require
from gpt1_jax.errors import UserError

_PACKAGE = Path(__file__).parent
# A wheel carries the presets inside the package, and a checkout beside it.
PRESETS = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "configs"
SECTIONS: dict[str, Any] = {
    field.name: field.type
    for field in dataclasses.fields(Config)
    if dataclasses.is_dataclass(field.type)
}
STRINGS = tuple[str, ...]


class Parser(jsonargparse.ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UserError(message)

    def add_fields(
        self, section: Any, prefix: str = "", aliases: Mapping[str, str] | None = None
    ) -> None:
        """A flag for each field of a dataclass, explained by the string below the field."""
        group = self.add_argument_group(section.__doc__.rstrip("."))
        for field in dataclasses.fields(section):
            if field.name in SECTIONS and section is Config:
                continue
            key = prefix + field.name
            flags = [f"--{key}", *([aliases[key]] if aliases and key in aliases else [])]
            kind: dict[str, Any] = {"type": field.type, "default": field.default}
            if field.type == STRINGS:
                kind = {"type": str, "nargs": "*", "default": []}
            explanation = _explanations(section)[field.name]
            group.add_argument(*flags, help=explanation, metavar=field.name.upper(), **kind)


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def load_config(
    source: str | os.PathLike | None = None, overrides: Mapping[str, Any] | None = None
) -> Config:
    """Without a `source`, the preset is quickstart, or continue if `overrides` has `init`."""
    changes = dotted(dict(overrides or {}))
    values = read_settings(source or ("continue" if changes.get("init") else "quickstart"))
    for key, rival in ("train.steps", "train.epochs"), ("train.epochs", "train.steps"):
        if changes.get(key):
            values.pop(rival, None)
    if "train.batch_size" in changes and "train.accumulation" not in changes:
        values.pop("train.accumulation", None)  # it was meant for the preset's batch size
    values |= changes
    if values.get("init"):
        fixed = [k for k in changes if k.startswith("model.") and k[6:] not in DROPOUT_KEYS]
        fixed += [key for key in changes if key in ("data.tokenizer", "data.vocab_size")]
        require(not fixed, f"{', '.join(fixed)} cannot be set: {values['init']} brings its own.")
    require(
        "model.vocab_size" not in changes,
        "model.vocab_size follows from the tokenizer. For a BPE's size, set data.vocab_size.",
    )
    return _checked(values)


def read_settings(source: str | os.PathLike) -> dict[str, Any]:
    path = PRESETS / f"{source}.yaml" if source in preset_names() else Path(source).expanduser()
    require(path.is_file(), f"{source} is no file and no preset ({', '.join(preset_names())}).")
    try:
        settings = yaml.safe_load(path.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise UserError(f"{source} is not valid YAML: {error}") from error
    require(isinstance(settings, dict), f"{source} must hold sections such as model: and train:.")
    settings.pop("run", None)  # a run's own config.yaml serves too
    return {k: v for k, v in dotted(settings).items() if not (k in SECTIONS and v is None)}


def require_known(key: str, known: list[str]) -> None:
    if key not in known:
        same_name = [name for name in known if name.endswith(f".{key.rpartition('.')[2]}")]
        near = same_name or difflib.get_close_matches(key, known, 1)
        hint = f"Did you mean {near[0]}?" if near else "--help lists them all."
        raise UserError(f"Unknown setting {key}. {hint}")


def _checked(values: dict[str, Any]) -> Config:
    parser = Parser()
    parser.add_fields(Config)
    for name, section in SECTIONS.items():
        parser.add_fields(section, f"{name}.")
    defaults = dict(parser.get_defaults().items())
    for key, value in values.items():
        require_known(key, list(defaults))
        if isinstance(value, os.PathLike):
            values[key] = os.fspath(value)
        elif defaults[key] == []:
            values[key] = list(as_tuple(value if isinstance(value, list | tuple) else str(value)))
        else:
            require(value is not None or defaults[key] is None, f"{key} needs a value.")
    tree = parser.parse_object(nested(values)).as_dict()
    return Config(**{k: SECTIONS[k](**v) if k in SECTIONS else v for k, v in tree.items()})


@cache
def _explanations(section: type) -> dict[str, str]:
    """The string below each field of a dataclass."""
    body: Any = ast.parse(inspect.getsource(sys.modules[section.__module__])).body
    [body] = (node.body for node in body if getattr(node, "name", "") == section.__name__)
    return {
        ast.unparse(field.target): ast.literal_eval(below.value)
        for field, below in zip(body, body[1:])
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }

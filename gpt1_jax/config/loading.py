"""A `Config` from a preset or a YAML file, and dotted keys on top of it."""

import dataclasses
import difflib
import os
from collections.abc import Iterable, Mapping
from itertools import permutations
from pathlib import Path
from typing import Any

import yaml

from gpt1_jax.config.flags import SECTIONS, Parser
from gpt1_jax.config.schema import (
    AUTO_PRESETS,
    DROPOUT_KEYS,
    Config,
    Origin,
    as_tuple,
    dotted,
    nested,
)
from gpt1_jax.errors import UserError, require

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the presets inside the package, and a checkout beside it.
PRESETS = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "configs"
LENGTHS = ("train.steps", "train.epochs")
KEYS = list(Config().settings())
# What a pretrained model brings with it.
MODELS_OWN = {key for key in KEYS if key.startswith("model.") and key[6:] not in DROPOUT_KEYS}
MODELS_OWN |= {"data.tokenizer", "data.vocab_size"}
_OF_TEXT = {"data.path", "data.val_path", "data.format", "data.column"}
_OF_PREPARING = _OF_TEXT | {"data.tokenizer", "data.vocab_size", "data.encoding", "out"}
_OF_PRETRAINING = {"init", "data.split", "train.minutes", "train.frequency_init"}
UNUSED_BY = {
    "train": {key for key in KEYS if key.startswith("task.")} | {"model.vocab_size"},
    "finetune": MODELS_OWN | _OF_TEXT | _OF_PRETRAINING,
    "prepare": set(KEYS) - _OF_PREPARING,
}
VOCABULARY_HINT = "It follows from the tokenizer. For a BPE's size, set data.vocab_size."


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def load_config(
    source: str | os.PathLike | None = None, overrides: Mapping[str, Any] | None = None
) -> Config:
    """Without a `source`, the preset is the one that suits `overrides`."""
    changes = dotted(dict(overrides or {}))
    name = source or default_preset(changes)
    values, preset = read_settings(name), str(name) if name in preset_names() else None
    if preset in AUTO_PRESETS and "model.heads" in changes:
        # A width that they divide, until the preset has sized the model.
        values["model.width"] = 2 * changes["model.heads"]
    config = _changed(values, changes)
    given = frozenset(changes if preset else _merged(values, changes))
    return dataclasses.replace(config, origin=Origin(preset, not source, given, config.settings()))


def default_preset(settings: Mapping[str, Any]) -> str:
    return "continue" if settings.get("init") else "auto" if settings.get("data.path") else "demo"


def load_config_for(
    command: str, source: str | os.PathLike | None, overrides: Mapping[str, Any]
) -> Config:
    """As `load_config`, but it refuses overrides that `command` has no use for."""
    changes = dotted(dict(overrides))
    require_used(changes, command)
    if command != "finetune":
        return load_config(source, changes)
    own: dict[str, Any] = {}
    if source and source != "finetune":  # it changes the paper's recipe, and need not repeat it
        own = {key: v for key, v in read_settings(source).items() if key not in MODELS_OWN}
    config = _changed(_merged(read_settings("finetune"), own | {"init": None}), changes)
    origin = Origin("finetune", not source, frozenset(own | changes), config.settings())
    return dataclasses.replace(config, origin=origin)


def require_used(keys: Iterable[str], command: str) -> None:
    for key in filter(UNUSED_BY[command].__contains__, keys):
        reason = {
            "train": "It is for finetune.",
            "finetune": "Name the table with --train, and its columns with --text and --label.",
            "prepare": "Give it to train.",
        }[command]
        if command == "finetune" and key in MODELS_OWN | {"init"}:
            reason = "MODEL is the model to start from, and brings its own shape and tokenizer."
        elif command == "finetune" and key in _OF_PRETRAINING:
            reason = "It is for train."
        elif key == "model.vocab_size":
            reason = VOCABULARY_HINT
        raise UserError(f"{command} has no use for {key}. {reason}")


def read_settings(source: str | os.PathLike) -> dict[str, Any]:
    path = PRESETS / f"{source}.yaml" if source in preset_names() else Path(source).expanduser()
    require(path.is_file(), f"{source} is no file and no preset ({', '.join(preset_names())}).")
    content = path.read_bytes()
    try:
        settings = yaml.safe_load(content) or {}
        _require_each_once(yaml.compose(content, yaml.SafeLoader), source, {})
    except yaml.YAMLError as error:
        raise UserError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from error
    require(isinstance(settings, dict), f"{source} must hold sections such as model: and train:.")
    settings.pop("run", None)  # a run's own config.yaml serves too
    return {k: v for k, v in dotted(settings).items() if not (k in SECTIONS and v is None)}


def _require_each_once(node: Any, source: object, lines: dict[str, int], prefix: str = "") -> None:
    """Of a key that stands twice, YAML's loader would drop the first without a word."""
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        name, line = f"{prefix}{key.value}", key.start_mark.line + 1
        require(
            name not in lines,
            f"{source}, line {line}: {name} is set already on line {lines.get(name)}. Merge the "
            "two.",
        )
        lines[name] = line
        if name.count(".") < 2:  # settings lie no deeper
            _require_each_once(value, source, lines, f"{name}.")


def require_known(key: str, known: list[str]) -> None:
    if key not in known:
        same_name = [name for name in known if name.endswith(f".{key.rpartition('.')[2]}")]
        near = same_name or difflib.get_close_matches(key, known, 1)
        hint = f"Did you mean {near[0]}?" if near else "--help lists them all."
        raise UserError(f"Unknown setting {key}. {hint}")


def _merged(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    replaced = [rival for key, rival in permutations(LENGTHS) if changes.get(key)]
    if changes.get("train.minutes"):
        replaced += LENGTHS
    if "train.batch_size" in changes:
        replaced.append("train.accumulation")  # it was meant for the old batch size
    return {key: value for key, value in values.items() if key not in replaced} | changes


def _changed(values: dict[str, Any], changes: dict[str, Any]) -> Config:
    """A file may hold settings that its run does not use. One that is given alone must count."""
    values = _merged(values, changes)
    if values.get("init"):
        fixed = sorted(MODELS_OWN.intersection(changes))
        require(not fixed, f"{', '.join(fixed)} cannot be set: {values['init']} brings its own.")
    require("model.vocab_size" not in changes, f"model.vocab_size cannot be set. {VOCABULARY_HINT}")
    config = _checked(values)
    for key in changes:
        if key == "data.vocab_size":
            require(config.data.tokenizer == "bpe", f"{key} needs data.tokenizer bpe.")
        elif key.startswith("optim.muon_"):
            require(config.optim.name == "muon", f"{key} needs optim.name muon.")
        elif key == "train.frequency_init":
            require(not config.init, f"{key} is for a new model, and init brings its weights.")
        elif key == "data.val_fraction" and config.data.val_fraction is not None:
            require(
                not (config.data.val_path or config.task.val),
                f"Give {key} or a file to validate on, not both.",
            )
    return config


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

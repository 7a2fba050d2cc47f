"""A parser that makes a flag of each field of a dataclass, and checks values against them."""

import argparse
import ast
import dataclasses
import inspect
import re
import sys
from collections.abc import Container, Mapping
from functools import cache
from typing import Any, Literal, NoReturn, get_args, get_origin

import jsonargparse

from gpt1_jax.config.schema import Config
from gpt1_jax.errors import UserError

SECTIONS: dict[str, Any] = {
    field.name: field.type
    for field in dataclasses.fields(Config)
    if dataclasses.is_dataclass(field.type)
}
STRINGS = tuple[str, ...]


def _text(value: Any) -> str:
    """jsonargparse would read a text as YAML, in which `#1` is a comment and `no` is false."""
    if isinstance(value, list | dict):
        raise UserError(f"A setting takes one text, not {value}.")
    return str(value)


def _text_or_null(value: Any) -> str | None:
    return None if value in (None, "null") else _text(value)


TEXT_TYPES: dict[Any, Any] = {str: _text, str | None: _text_or_null}


class _Help(jsonargparse.DefaultHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        """A flag's placeholder shows its type, so only the default is added."""
        if action.required or action.nargs == 0:
            return action.help or ""
        default = {"": "none", "[]": "none", "None": "null"}.get(str(action.default))
        return f"{action.help} (default: {default or str(action.default).lower()})"


class Parser(jsonargparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        self.text_flags: set[str] = set()
        super().__init__(formatter_class=_Help, **options)

    def add_argument(self, *flags: Any, **options: Any) -> Any:
        if options.get("type") is str:
            options["type"] = _text
            self.text_flags.update(flags)
        return super().add_argument(*flags, **options)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if wrong := re.match(
            r'Parser key "(.*)":\s*Expected type: (.*?)\. Got value: (.*)', message
        ):
            choices = re.findall(r"'(\w+)'", wrong[2])
            kinds = {"int": "a whole number", "float": "a number", "bool": "true or false"}
            kind = kinds.get(wrong[2].removesuffix(" | null"), "one string")
            raise UserError(f"{wrong[1]} takes {' or '.join(choices) or kind}, not {wrong[3]}.")
        if message.startswith("unrecognized"):
            message += ". A value follows its flag, in quotes if it has spaces."
        raise UserError(f"{message}\nusage: {self.usage}" if self.usage else message)

    def add_fields(
        self,
        section: Any,
        prefix: str = "",
        aliases: Mapping[str, str] | None = None,
        without: Container[str] = (),
        title: str | None = None,
    ) -> None:
        """A flag for each field of a dataclass, explained by the string below the field."""
        group = self.add_argument_group(title or section.__doc__.rstrip("."))
        for field in dataclasses.fields(section):
            key = prefix + field.name
            if key in without or key == "origin" or field.type in SECTIONS.values():
                continue
            flags = [f"--{key}", *([aliases[key]] if aliases and key in aliases else [])]
            kind: dict[str, Any] = {
                "type": TEXT_TYPES.get(field.type, field.type),
                "default": field.default,
            }
            if field.type == STRINGS:
                kind = {"type": _text, "nargs": "*", "default": []}
            self.text_flags.update(flags if field.type in TEXT_TYPES else ())
            explanation = _explanations(section)[field.name]
            group.add_argument(*flags, help=explanation, metavar=_placeholder(field), **kind)


def _placeholder(field: dataclasses.Field) -> str:
    kind: Any = field.type
    if type(None) in get_args(kind):
        kind = get_args(kind)[0]
    if get_origin(kind) is Literal:
        return f"{{{','.join(get_args(kind))}}}"
    return {int: "N", float: "X", bool: "{true,false}"}.get(kind, field.name.upper())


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

"""Each command's flags. Nothing here loads JAX, so help and mistakes are answered at once."""

import re
from collections.abc import Sequence
from typing import Any, Literal

from gpt1_jax.config import Config, DataConfig
from gpt1_jax.options import Sampling, TableOptions
from gpt1_jax.settings import (
    SECTIONS,
    Parser,
    load_config,
    preset_names,
    read_settings,
    require_known,
)

COMMANDS = {
    "train": "Pretrain on text, or resume. With no arguments, a small model on Python's manual.",
    "generate": "Continue a prompt.",
    "eval": "Print loss and bits a byte on text, or a task's metrics on a table, as JSON.",
    "finetune": "Fine-tune on a labelled table.",
    "predict": "Label a table's rows, as JSON Lines.",
    "export": "Write a folder that transformers loads.",
    "prepare": "Tokenize a corpus once, ahead of a long run.",
}
MODEL_HELP = "A run folder, a Hugging Face format folder, or a hub name."
TASK_FLAGS = {f"task.{name}": f"--{name}" for name in ("val", "text", "choices", "label")}


def parse_config(command: str, argv: Sequence[str]) -> tuple[Config, dict[str, Any]]:
    """The config of train, finetune or prepare, and the flags that are no part of it."""
    parser = Parser(prog=f"gpt1 {command}", description=COMMANDS[command])
    is_task = command == "finetune"
    preset = "finetune" if is_task else "quickstart"
    parser.usage = f"gpt1 {command} {'MODEL --task T --train FILE ' * is_task}[options]"
    presets = f"A YAML file or a preset: {', '.join(preset_names())}. The defaults below are"
    parser.add_argument(
        "--config",
        type=str,
        default=preset,
        help=f"{presets} {preset}'s. What another leaves out is as in the paper.",
    )
    if command == "prepare":
        parser.add_argument("--out", type=str, required=True, help="The folder to write.")
        parser.add_fields(DataConfig, "data.")
    else:
        parser.add_argument("--dry_run", action="store_true", help="Print the cost; do not train.")
        if is_task:
            parser.add_argument("MODEL", type=str, help=MODEL_HELP)
            show_help = "Print this many encoded examples; do not train."
            parser.add_argument("--show", type=int, default=0, metavar="N", help=show_help)
        parser.add_fields(Config)
        for name, section in SECTIONS.items():
            if name != "task" or is_task:
                parser.add_fields(section, f"{name}.", TASK_FLAGS)
    known = dict(parser.get_defaults().items())
    parser.set_defaults({key: v for key, v in read_settings(preset).items() if key in known})

    if is_task:  # the parser would take these two for whole sections
        argv = [re.sub(r"^--(task|train)(?==|$)", _task_flag, word) for word in argv]
    given = _parse(parser, argv, defaults=False)
    extra = {name: given.pop(name, None) for name in ("config", "dry_run", "show", "MODEL")}
    if is_task:
        given["init"] = extra["MODEL"]
        if extra["config"]:  # a file changes the paper's recipe, and need not repeat it
            given = _without_architecture(read_settings(extra["config"]), given) | given
    return load_config(preset if is_task else extra["config"], given), extra


def parse_model_command(command: str, argv: Sequence[str]) -> dict[str, Any]:
    parser = Parser(prog=f"gpt1 {command}", description=COMMANDS[command])
    needs = {"export": "DIR ", "generate": ""}.get(command, "--data FILE ")
    parser.usage = f"gpt1 {command} MODEL {needs}[options]"
    parser.add_argument("MODEL", type=str, help=MODEL_HELP)
    parser.add_argument(
        "--splitting",
        type=Literal["openai", "huggingface"],
        default="openai",
        help="Split words for the released GPT-1 as in its training, or as transformers does.",
    )
    if command == "export":
        parser.add_argument("DIR", type=str, help="A new or empty folder.")
        return _parse(parser, argv)
    parser.add_argument(
        "--precision",
        type=Literal["float32", "bfloat16", "int8"],
        default="float32",
        help="Round the weights to go faster: int8 suits CPUs, bfloat16 GPUs.",
    )
    if command == "generate":
        parser.add_argument("--prompt", type=str, default="", help="The text to continue.")
        parser.add_fields(Sampling)
        return _parse(parser, argv)
    parser.add_argument("--data", type=str, required=True, help="A table, or for eval any text.")
    if command == "eval":
        stride = "Tokens between the starts of windows of text; null is the context."
        parser.add_argument("--stride", type=int | None, default=None, help=stride)
    parser.add_fields(
        TableOptions, aliases={"encoding": "--data.encoding", "text": "--data.column"}
    )
    return _parse(parser, argv)


def _parse(parser: Parser, argv: Sequence[str], defaults: bool = True) -> dict[str, Any]:
    known = [flag.removeprefix("--") for flag in parser._option_string_actions]
    for word in argv:
        flag = word.partition("=")[0]
        if flag.startswith("--") and " " not in flag and flag[2:3].isalpha():
            require_known(flag[2:], known)
    return dict(parser.parse_args(list(argv), defaults=defaults).items())


def _task_flag(match: re.Match[str]) -> str:
    return "--task.name" if match[1] == "task" else "--task.train"


def _without_architecture(values: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """What a file may change in fine-tuning: not what the model brings, nor a length given."""
    brought = ("model.", "data.tokenizer", "data.vocab_size")
    lengths = ("train.steps", "train.epochs")
    skipped = brought + (lengths if any(key in given for key in lengths) else ())
    return {k: v for k, v in values.items() if "dropout" in k or not k.startswith(skipped)}

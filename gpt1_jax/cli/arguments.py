"""Each command's flags. Nothing here loads JAX, so help and mistakes are answered at once."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from gpt1_jax.config import Config
from gpt1_jax.config.flags import SECTIONS, Parser
from gpt1_jax.config.inference import Precision, Sampling, TableOptions
from gpt1_jax.config.loading import (
    UNUSED_BY,
    load_config_for,
    preset_names,
    read_settings,
    require_known,
    require_used,
)
from gpt1_jax.errors import require

COMMANDS = {
    "train": "Pretrain on text, or resume. With no arguments, a small model on Python's manual.",
    "generate": "Continue a prompt.",
    "eval": "Print loss and bits a byte on text, or a task's metrics on a table, as JSON.",
    "finetune": "Fine-tune on a labelled table.",
    "predict": "Label a table's rows: as JSON Lines, or with --out as a copy of the table.",
    "export": "Write a folder that transformers loads.",
    "prepare": "Tokenize a corpus once, ahead of a long run.",
    "inspect": "Show each token's surprise, and with --out a page of what every layer does.",
    "compare": "Set runs side by side: their settings, their scores, and with --out their curves.",
    "parity": "Compare JAX with PyTorch, layer by layer.",
}
USAGES = {
    "train": "[--config PRESET] [--data.path PATH] [--out DIR]",
    "generate": "MODEL [--prompt TEXT]",
    "eval": "MODEL --data PATH",
    "finetune": "MODEL --task TASK --train FILE",
    "predict": "MODEL --data FILE [--out FILE]",
    "export": "MODEL DIR",
    "prepare": "--data.path PATH --out DIR",
    "inspect": "MODEL --prompt TEXT [--out page.html]",
    "compare": "RUN... [--out plot.png]",
    "parity": "MODEL | --config PRESET [--data PATH]",
}
MODEL_HELP = "A run folder, a Hugging Face format folder, or a hub name."
TASK_FLAGS = {f"task.{name}": f"--{name}" for name in ("val", "text", "choices", "label")}


def parse_config(command: str, argv: Sequence[str]) -> tuple[Config, dict[str, Any]]:
    """The config of train, finetune or prepare, and the flags that are no part of it."""
    parser = _parser(command)
    is_task = command == "finetune"
    if is_task:
        parser.add_argument("MODEL", type=str, help=MODEL_HELP)
        config_help = "A YAML file of changes to the defaults below, which are the paper's recipe."
    else:
        presets = ", ".join(name for name in preset_names() if name != "finetune")
        config_help = (
            f"A YAML file or a preset: {presets}. Null is auto with --data.path, which sizes the "
            "run to the text; continue with --init; else demo. The defaults below hold for what "
            "a preset or a file leaves out."
        )
    parser.add_argument("--config", type=str, default=None, help=config_help)
    unused = UNUSED_BY[command]
    if command == "prepare":
        parser.add_argument("--out", type=str, required=True, help="The folder to write.")
    else:
        parser.add_argument("--dry_run", action="store_true", help="Print the cost; do not train.")
        fresh_help = "Start again, and move the earlier run aside. Nothing is deleted."
        parser.add_argument("--fresh", action="store_true", help=fresh_help)
        parser.add_fields(Config, without=unused, title="The run")
    if is_task:
        show_help = "Print this many encoded examples; do not train."
        parser.add_argument("--show", type=int, default=0, metavar="N", help=show_help)
    for name in sorted(SECTIONS, key=lambda name: name != "task"):
        title = "Reading the table" if is_task and name == "data" else None
        parser.add_fields(SECTIONS[name], f"{name}.", TASK_FLAGS, unused, title)
    if is_task:
        parser.set_defaults(read_settings("finetune"))
        # The parser would take these two for whole sections.
        argv = [re.sub(r"^--(task|train)(?==|$)", _task_flag, word) for word in argv]
    require_used(_flag_names(argv), command)
    given = _parse(parser, argv, defaults=False)
    extra = {
        name: given.pop(name, None)
        for name in ("config", "dry_run", "fresh", "show", "MODEL", "network")
    }
    require((extra["show"] or 0) >= 0, "--show takes a number of examples, such as 3.")
    require(not (extra["show"] and extra["dry_run"]), "Give --show or --dry_run, not both.")
    config = load_config_for(command, extra["config"], given)
    return replace(config, init=extra["MODEL"] or config.init), extra


def parse_model_command(command: str, argv: Sequence[str]) -> dict[str, Any]:
    parser = _parser(command)
    if command == "compare":
        parser.add_argument("RUN", type=str, nargs="+", help="Run folders, of either framework.")
        parser.add_argument("--out", type=str, default=None, help="The picture to write.")
        return _parse(parser, argv)
    if command == "parity":
        add = partial(parser.add_argument, type=str, default=None)
        add("MODEL", nargs="?", help=MODEL_HELP)
        add("--config", help="A preset or a YAML file, to compare with new weights.")
        add("--data", help="The text to compare on.")
        add("--reference", metavar="FILE.py:CLASS", help="Your own PyTorch network.")
        add("--json", metavar="FILE", help="Write the table here too.")
        return _parse(parser, argv)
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
    if command == "inspect":
        parser.add_argument("--prompt", type=str, required=True, help="The text to read.")
        parser.add_argument("--out", type=str, default=None, help="The HTML file to write.")
        return _parse(parser, argv)
    parser.add_argument(
        "--precision",
        type=Precision,
        default="float32",
        help="Round the weights to go faster: int8 suits CPUs, and auto GPUs.",
    )
    if command == "generate":
        parser.add_argument("--prompt", type=str, default="", help="The text to continue.")
        parser.add_argument(
            "--interactive", action="store_true", help="Answer each line that is typed."
        )
        parser.add_fields(Sampling)
        return _parse(parser, argv)
    data_help = "Text, or a labelled table." if command == "eval" else "The table to label."
    parser.add_argument("--data", type=str, required=True, help=f"{data_help} - is standard input.")
    if command == "predict":
        out_help = "Write the table with its predictions: .csv, .tsv, .xlsx, .jsonl or .parquet."
        parser.add_argument("--out", type=str, default=None, metavar="FILE", help=out_help)
    if command == "eval":
        stride = "Tokens between the starts of windows of text; null is the context."
        parser.add_argument("--stride", type=int | None, default=None, metavar="N", help=stride)
    parser.add_fields(
        TableOptions, aliases={"encoding": "--data.encoding", "text": "--data.column"}
    )
    return _parse(parser, argv)


def _parser(command: str) -> Parser:
    usage = f"gpt1 {command} {USAGES[command]} [options]"
    parser = Parser(prog=f"gpt1 {command}", usage=usage, description=COMMANDS[command])
    if command not in ("prepare", "compare"):
        own = "Your own network, in place of GPT."
        parser.add_argument("--network", type=str, default=None, metavar="FILE.py:CLASS", help=own)
    return parser


def _parse(parser: Parser, argv: Sequence[str], defaults: bool = True) -> dict[str, Any]:
    known = [flag.removeprefix("--") for flag in parser._option_string_actions]
    words, texts = _take_texts(parser, argv)
    for name in _flag_names(words):
        require_known(name, known)
    return dict(parser.parse_args(words, defaults=defaults).items()) | texts


def _take_texts(parser: Parser, argv: Sequence[str]) -> tuple[list[str], dict[str, list[str]]]:
    """The words for the parser, and the values of the flags that take a list of texts.

    Left to itself, the parser would take a value such as -x for a flag, and of a flag that is
    given twice it would keep only the last. That suits a number, but would lose a file or a
    prompt.
    """
    words, rest, actions = [], list(argv), parser._option_string_actions
    values: dict[str, list[str]] = {}
    lists: dict[str, list[str]] = {}
    while rest:
        flag, has_value, value = (word := rest.pop(0)).partition("=")
        if not (action := actions.get(flag)) or action.nargs == 0:
            words.append(word)
            continue
        given = [value] if has_value else []
        while rest and (not given or action.nargs == "*" and not has_value):
            if rest[0].partition("=")[0] in actions or (given and _flag_names(rest[:1])):
                break
            given.append(rest.pop(0))
        if action.nargs == "*":
            lists.setdefault(action.dest, []).extend(given)
            continue
        require(
            flag not in parser.text_flags or values.setdefault(action.dest, given) == given,
            f"{flag} is given twice, and takes one value. Leave one out.",
        )
        words.append("=".join([flag, *given]))
    return words, lists


def _flag_names(argv: Sequence[str]) -> list[str]:
    return [flag[1] for word in argv if (flag := re.match(r"--([^\W\d_][^ =]*)(=|$)", word))]


def _task_flag(match: re.Match[str]) -> str:
    return "--task.name" if match[1] == "task" else "--task.train"

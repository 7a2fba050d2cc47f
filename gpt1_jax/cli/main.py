"""The `gpt1` command. Imports wait until a command needs them, so that mistakes fail fast."""

import gc
import json
import os
import shlex
import shutil
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import gpt1_jax
from gpt1_jax import runtime
from gpt1_jax.cli.arguments import COMMANDS, parse_config, parse_model_command
from gpt1_jax.cli.display import run_command, say
from gpt1_jax.cli.interactive import converse, print_continuation
from gpt1_jax.cli.parity import parity
from gpt1_jax.cli.user_code import import_class
from gpt1_jax.config import Config
from gpt1_jax.config.inference import Sampling
from gpt1_jax.errors import require
from gpt1_jax.training.cluster import join_cluster
from gpt1_jax.training.progress import displayed

SAMPLE_TOKENS, SAMPLE_LINES = 200, 6


def console(*command: str) -> int:
    """The entry point of a process."""
    runtime.restart_with_huge_pages()
    gc.set_threshold(100_000)  # importing and tracing make many objects, and little garbage
    if sys.stdout is None:
        say("error: Standard output is closed. To discard the results, send them to /dev/null.")
        return 2
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    status = main([*command, *sys.argv[1:]])
    gc.freeze()  # or Python would go through every object once more as it exits
    return status


def main(argv: Sequence[str]) -> int:
    command, *rest = argv or ["--help"]
    return run_command(lambda: _dispatch(command, rest))


def _dispatch(command: str, argv: list[str]) -> None:
    if command == "--version":
        from importlib.metadata import version

        print(f"gpt1-jax {version('gpt1-jax')}")
        return
    if command in ("help", "-h", "--help"):
        print("usage: gpt1 COMMAND [options]\n")
        print("".join(f"  {name:10}{purpose}\n" for name, purpose in COMMANDS.items()))
        print("gpt1 COMMAND --help explains a command's options.")
        return
    require(command in COMMANDS, f"Unknown command {command}. Try {', '.join(COMMANDS)}.")
    if command == "prepare":
        _prepare(parse_config(command, argv)[0])
    elif command in ("train", "finetune"):
        _train(command, *parse_config(command, argv))
    else:
        run = {"generate": _generate, "eval": _eval, "predict": _predict, "export": _export}
        run |= {"inspect": _inspect, "parity": parity, "compare": _compare}
        run[command](parse_model_command(command, argv))


def _train(command: str, config: Config, flags: dict[str, Any]) -> None:
    started = time.monotonic()
    runtime.configure_training(config)
    join_cluster(config.cluster)

    from gpt1_jax.api import finetuning_setup, pretrain

    network = import_class(flags["network"])
    own = f" --network {shlex.quote(flags['network'])}" if network else ""
    if flags["show"]:
        setup = finetuning_setup(str(config.init), config, network)
        print(*setup.show_examples(flags["show"]), sep="\n")
        return
    if flags["dry_run"]:
        for name, value in gpt1_jax.estimate(config, network).items():
            print(f"{name:17}{value}")
        return
    if command == "finetune":
        model = gpt1_jax.finetune(config.init, config, network=network, fresh=flags["fresh"])
        if runtime.is_first_host():
            print(model.name)
            use = "generate {} --interactive" if model.responds else "predict {} --data FILE"
            say(f"Next: {_program()} {use.format(shlex.quote(model.name) + own)}")
        return

    with displayed() as display:
        model, verdict = pretrain(config, display, started, network, fresh=flags["fresh"])
    if runtime.is_first_host():
        say("A sample:\n")
        print(_sample(model, config.train.seed), flush=True)
        say(f"\n{verdict}\nNext: {_program()} generate {shlex.quote(str(model.name))}{own}")


def _sample(model: Any, seed: int) -> str:
    """Lines are drawn one by one, as a batch of them would take another compilation."""
    seeds = range(seed, seed + (SAMPLE_LINES if model.lines else 1))
    tokens = min(SAMPLE_TOKENS, 4 * model.config.context)
    texts = [model.generate(max_new_tokens=tokens, seed=each)[0] for each in seeds]
    return "\n".join(text.strip("\n") for text in texts)


def _prepare(config: Config) -> None:
    from gpt1_jax.data.corpus.prepare import prepare
    from gpt1_jax.data.corpus.sources import find_sources
    from gpt1_jax.storage.models import read_tokenizer
    from gpt1_jax.training import auto

    out = Path(str(config.out)).expanduser()
    sources = find_sources(config.data)
    if config.is_auto:
        hardware = auto.GPU if runtime.count_nvidia_cards() else auto.CPU
        config = auto.choose_reading(config, sources, hardware.usual_work)
    print(prepare(config.data, read_tokenizer(config.data.tokenizer), out, sources))
    say(f"Next: {_program()} train --data.path {shlex.quote(str(out))}")


def _generate(flags: dict[str, Any]) -> None:
    require(
        not (flags["interactive"] and flags["prompt"]), "Give --prompt or --interactive, not both."
    )
    options = asdict(Sampling(**{name: flags[name] for name in Sampling.__annotations__}))
    if flags["interactive"]:
        converse(_load(flags), options)
    else:
        print_continuation(_load(flags), flags["prompt"], options)


def _eval(flags: dict[str, Any]) -> None:
    runtime.keep_freed_memory()
    with displayed() as display:
        report = _load(flags).evaluate(on_rows=display.count_rows, **flags)
    print(json.dumps(report, ensure_ascii=False))


def _predict(flags: dict[str, Any]) -> None:
    runtime.keep_freed_memory()
    model, out = _load(flags), flags.pop("out")
    with displayed() as display:
        if out:
            model.write_predictions(out=out, on_rows=display.count_rows, **flags)
            display.say(f"Wrote {out}")
            return
        for prediction in model.iter_predictions(on_rows=display.count_rows, **flags):
            display.draw("")
            print(json.dumps(prediction, ensure_ascii=False))


def _inspect(flags: dict[str, Any]) -> None:
    from gpt1_jax.inference.page import page, table_lines
    from gpt1_jax.storage.atomic import replacing

    out = Path(flags["out"]).expanduser() if flags["out"] else None
    require(
        not out or out.suffix.lower() in (".html", ".htm"), "--out names a file such as page.html."
    )
    seen = _load(flags).inspect(flags["prompt"])
    print(*table_lines(seen), sep="\n")
    if out:
        with replacing(out) as partial:
            partial.write_text(page(seen), encoding="utf-8")
        say(f"Open {out} in a browser.")


def _compare(flags: dict[str, Any]) -> None:
    from gpt1_jax.storage import comparison

    out = Path(flags["out"]).expanduser() if flags["out"] else None
    require(
        not out or out.suffix.lower() in (".png", ".svg", ".pdf"),
        "--out names a file such as plot.png.",
    )
    runs = [comparison.read_run(name) for name in flags["RUN"]]
    print(*comparison.table_lines(runs), sep="\n")
    if out:
        comparison.plot(runs, out)
        say(f"Wrote {out}")


def _export(flags: dict[str, Any]) -> None:
    require(not flags["network"], "Cannot export your own network: transformers has only GPT's.")
    from gpt1_jax.storage.export import write_folder
    from gpt1_jax.storage.models import read_model

    write_folder(read_model(flags["MODEL"], flags["splitting"]), Path(flags["DIR"]).expanduser())
    print(flags["DIR"])


def _load(flags: dict[str, Any]) -> Any:
    """Loads MODEL, and takes the flags that say how out of `flags`."""
    options = {name: flags.pop(name) for name in ("precision", "splitting") if name in flags}
    model = gpt1_jax.load(flags.pop("MODEL"), network=import_class(flags.pop("network")), **options)
    runtime.report_unused_gpu()
    return model


def _program() -> str:
    """How to call this command, from a shell in which the environment may not be active."""
    beside_python = Path(sys.executable).with_name("gpt1")
    if shutil.which("gpt1") or not beside_python.exists():
        return "gpt1"
    return shlex.quote(min(str(beside_python), os.path.relpath(beside_python), key=len))

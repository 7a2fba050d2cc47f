"""Time JAX beside PyTorch, transformers and CTranslate2, on this machine."""

import argparse
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import commands, report
from benchmarks.finetuning import task_cases
from benchmarks.harness import Case, Result, in_own_process, measure
from benchmarks.inference import inference_cases
from benchmarks.machine import describe_machine
from benchmarks.training_step import step_case
from gpt1_jax.cli.display import run_command, say
from gpt1_jax.config import Config
from gpt1_jax.config.loading import load_config
from gpt1_jax.errors import require

SIZES = {  # preset, vocabulary, batch on a CPU, batch on a GPU
    "tiny": ("shakespeare_cpu", 65, 12, 12),
    "6x384": ("shakespeare", 65, 8, 64),
    "mini_gpt": ("mini_gpt", 32000, 2, 32),
    "gpt1": ("gpt1", 40478, 1, 64),
}
QUIET = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # contenders share the GPU
}


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--full", action="store_true", help="Add the large sizes, and the cases that need --data.")
    add("--only", metavar="REGEX", help="Run the cases of --full whose names match.")
    add("--without", metavar="REGEX", help="Leave out the contenders whose names match.")
    add("--config", help="Time this preset or YAML file's step and inference instead.")
    add("--data", default=os.environ.get("GPT1_TEST_DATA"), help="The folder of real data sets.")
    add(
        "--model",
        default="openai-community/openai-gpt",
        help="The MODEL to fine-tune, and to draw a first token from.",
    )
    add("--json", type=Path, metavar="FILE", help="Write the results here too.")
    add("--chart", type=Path, metavar="FILE", default="benchmark.png", help="Default: %(default)s.")
    return run_command(partial(_run, parser.parse_args(argv)))


def _run(flags: argparse.Namespace) -> None:
    own = load_config(flags.config) if flags.config else None
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(QUIET, GPT1_CACHE=scratch, TORCHINDUCTOR_CACHE_DIR=scratch)
        machine = in_own_process(describe_machine)
        jobs = _jobs(flags, own, Path(scratch), machine["gpu"])
        chosen = [job for name, job in jobs.items() if re.search(flags.only or "", name)]
        require(chosen, f"--only matches none of: {'; '.join(jobs)}.")
        print(report.machine_line(machine), report.HEADER, sep="\n", flush=True)
        results: list[Result] = []
        for job in chosen:
            new = job()
            results += new
            print(report.table_rows(new, machine), flush=True)
            if flags.json:
                report.write_json(results, machine, flags.json)
    report.write_chart(results, flags.chart)
    say(f"Chart: {flags.chart}")


def _jobs(
    flags: argparse.Namespace, own: Config | None, scratch: Path, gpu: bool
) -> dict[str, Callable[[], list[Result]]]:
    is_full = (flags.full or flags.only) and not own
    cases: list[Case] = []
    whole_runs: dict[str, Callable[[], list[Result]]] = {}
    if own:
        # The corpus is not read, so a trained tokenizer's size is taken from the config.
        vocab_size = {"char": 65, "bpe": own.data.vocab_size}.get(own.data.tokenizer)
        own = replace(own, model=replace(own.model, vocab_size=vocab_size or own.model.vocab_size))
        cases.append(step_case("config", own, gpu))
        cases += inference_cases("config", own.model, scratch, gpu)[:1] * (own.model.context > 16)
    else:
        for name in SIZES if is_full else ["tiny", "6x384"]:
            cases += [step_case(name, _sized(name, gpu), gpu, dropout) for dropout in (0.0, 0.1)]
        cases += inference_cases("6x384", _sized("6x384", gpu).model, scratch, gpu)[:1]
    if is_full:
        cases += inference_cases("gpt1", _sized("gpt1", gpu).model, scratch, gpu)
        whole_runs["first token"] = partial(commands.first_token, flags.model)
        if flags.data:
            cases += task_cases(flags.model, Path(flags.data), scratch, gpu)
            text = Path(flags.data).resolve() / "tinyshakespeare" / "input.txt"
            whole_runs["time to a loss"] = partial(commands.time_to_loss, text, scratch, gpu)
            whole_runs["prepare"] = partial(commands.corpus_scaling, text, scratch)
        else:
            say("With no --data, fine-tuning, time to a loss and preparing are left out.")
    for case in cases if flags.without else []:
        case.contenders[1:] = [
            each for each in case.contenders[1:] if not re.search(flags.without, each.name)
        ]
    return {**{case.name: partial(measure, case) for case in cases}, **whole_runs}


def _sized(name: str, gpu: bool) -> Config:
    preset, vocab_size, cpu_batch, gpu_batch = SIZES[name]
    config = load_config(preset, {"train.batch_size": gpu_batch if gpu else cpu_batch})
    return replace(config, model=replace(config.model, vocab_size=vocab_size))

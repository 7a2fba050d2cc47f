"""Run every command on this machine's card, then time it beside PyTorch. Needs no network."""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics

import psutil

from gpt1_jax.cli.display import run_command, say
from gpt1_jax.errors import RunError
from gpt1_jax.storage.atomic import remove, replacing
from gpt1_jax.storage.run_folder import RunFolder

GPT1 = "-m", "gpt1_jax"
BENCHMARK = Path(__file__).resolve().parents[1] / "scripts/benchmark.py"
# Heads of 64, with dropout, take the paths that GPT-1 takes.
SIZES = {
    "usual": {"layers": 2, "width": 128, "heads": 2, "context": 128, "dropout": 0.1},
    "small": {"layers": 1, "width": 32, "heads": 1, "context": 32, "dropout": 0.1},
}
STEPS = 300
PROMPT = "The value of an expression"
DESCRIBE = """
import jax, platform
print(platform.platform(), "Python", platform.python_version(), "jax", jax.__version__)
for device in jax.devices():
    print(device.platform, device.device_kind, device.client.platform_version)
"""


class OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class Checks:
    """Each public method is one check. It returns what the report shows, or raises RunError."""

    folder: Path
    is_small: bool
    deadline: float

    def machine(self) -> str:
        shown = self._run("-c", DESCRIBE)
        _expect(self.is_small or "\ngpu " in shown, f"JAX finds no GPU.\n{shown}")
        return shown

    def train(self) -> str:
        return self._run(*self._training("whole"))  # which fails if it learns nothing

    def kill_and_resume(self) -> str:
        whole, killed = (RunFolder(self.folder / name) for name in ("whole", "killed"))
        remove(killed.path)
        self._run(*self._training("killed"), kill_when=lambda: any(killed.checkpoints.steps()))
        shown = self._run(*self._training("killed"))
        _expect("Resuming from step" in shown, f"It did not resume.\n{shown}")
        _expect(whole.published(), "There is no whole run to compare it with.")
        losses = [each.records()[-1]["val_loss"] for each in (whole, killed)]
        _expect(abs(losses[1] / losses[0] - 1) < 0.02, f"Whole and resumed, it ends at {losses}.")
        return f"Whole and resumed, it ends at {losses}."

    def generate(self) -> str:
        shown = self._run(*GPT1, "generate", "whole", f"--prompt={PROMPT}", "--top_k=20")
        _expect(len(shown.partition(PROMPT)[2].strip()) > 20, f"It wrote next to nothing.\n{shown}")
        return shown

    def finetune(self) -> str:
        lines = sorted({line[:30] for line in topics["types"].splitlines() if line[:30].islower()})
        rows = [
            {"text": text, "label": label}
            for line in lines[:150]
            for label, text in [("lower", line), ("upper", line.upper())]
        ]
        (self.folder / "cases.json").write_text(json.dumps(rows), "utf-8")
        task = "--task=classification", "--train=cases.json", "--optim.lr=0.002"
        return self._run(*GPT1, "finetune", "whole", *task, "--out=cases")

    def predict(self) -> str:
        self._run(*GPT1, "predict", "cases", "--data=cases.json", "--out=predicted.jsonl")
        lines = (self.folder / "predicted.jsonl").read_text("utf-8").splitlines()
        right = sum(row["label"] == row["prediction"] for row in map(json.loads, lines))
        _expect(right > 0.9 * len(lines), f"Only {right} of {len(lines)} are right.")
        return f"{right} of {len(lines)} are right."

    def open_on_the_cpu(self) -> str:
        (self.folder / "text.txt").write_text(topics["assignment"], "utf-8")
        losses = []
        for variables in {}, {"JAX_PLATFORMS": "cpu"}:
            shown = self._run(*GPT1, "eval", "whole", "--data=text.txt", variables=variables)
            losses += [json.loads(x)["loss"] for x in shown.splitlines() if x.startswith('{"')]
        _expect(abs(losses[1] / losses[0] - 1) < 1e-3, f"The card and the CPU score {losses}.")
        return f"The card and the CPU score {losses}."

    def parity(self) -> str:
        _expect(find_spec("torch"), "It needs PyTorch: pip install -e '.[torch]'")
        return self._run(*GPT1, "parity", "whole").splitlines()[-1]

    def time_decoding(self) -> str:
        return self._time("^decode config" if self.is_small else "^decode gpt1, batch 1$")

    def time_a_step(self) -> str:
        return self._time("^step config" if self.is_small else "^step gpt1.*dropout 0.1")

    def _time(self, case: str) -> str:
        small = ["--config=whole/config.yaml", "--without=compiled|stock|16|8|32|Trans|cast"]
        flags = small if self.is_small else ["--without=torch compiled|transformers"]
        return self._run(str(BENCHMARK), f"--only={case}", *flags)

    def _training(self, out: str) -> list[str]:
        sizes = SIZES["small" if self.is_small else "usual"]
        model = [f"--model.{name}={size}" for name, size in sizes.items()]
        length = f"--train.steps={STEPS}", f"--train.eval_every={STEPS // 6}"
        return [*GPT1, "train", "--config=demo", *model, *length, f"--out={out}"]

    def _run(
        self, *words: str, kill_when: Callable[[], bool] = bool, variables: dict | None = None
    ) -> str:
        """Python's output, which is also in output.log while it runs."""
        log = self.folder / "output.log"
        with log.open("wb") as file:
            process = psutil.Popen(
                [sys.executable, *words],
                cwd=self.folder,
                env=os.environ | {"PYTHONUNBUFFERED": "1"} | (variables or {}),
                stdout=file,
                stderr=file,
            )
        try:
            while process.poll() is None and not kill_when():
                if time.monotonic() > self.deadline:
                    raise OutOfTime
                time.sleep(0.01)
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in [*process.children(recursive=True), process]:
                    each.kill()
                process.wait()
        shown = log.read_text("utf-8", "replace")
        _expect(
            not process.returncode or kill_when(), f"It exited with {process.returncode}.\n{shown}"
        )
        return shown


NAMES = [name for name in vars(Checks) if not name.startswith("_")]


def _expect(is_so: object, otherwise: str) -> None:
    if not is_so:
        raise RunError(otherwise)


def _run(flags: argparse.Namespace) -> None:
    folder = flags.out.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    checks, kept = (
        Checks(folder, flags.small, time.monotonic() + 60 * flags.minutes),
        folder / "results.json",
    )
    results = {name: {"verdict": "not run", "seconds": 0, "shown": ""} for name in NAMES}
    results |= json.loads(kept.read_text("utf-8")) if kept.exists() else {}
    for name in flags.only:
        if results[name]["verdict"] == "passed":
            continue
        start = time.monotonic()
        try:
            verdict, shown = "passed", getattr(checks, name)()
        except OutOfTime:
            verdict, shown = "out of time", (folder / "output.log").read_text("utf-8", "replace")
        except Exception as error:  # whatever went wrong, the next check may still tell us more
            verdict, shown = "failed", f"{type(error).__name__}: {error}"
        seconds = round(time.monotonic() - start)
        results[name] = {"verdict": verdict, "seconds": seconds, "shown": shown[-6000:]}
        for path, text in (kept, json.dumps(results)), (folder / "report.md", _report(results)):
            with replacing(path) as unfinished:
                unfinished.write_text(text, "utf-8")
        print(f"{name:16}{verdict}, in {seconds} s", flush=True)
        if verdict == "out of time":
            break
    say(f"The report, to attach to a bug: {folder / 'report.md'}")
    left = [name for name in flags.only if results[name]["verdict"] != "passed"]
    _expect(not left, f"Not passed: {', '.join(left)}. The same command goes on with those.")


def _report(results: dict[str, dict]) -> str:
    """Output is indented, which makes it a block of plain text in Markdown."""
    return "".join(
        f"## {name}: {each['verdict']}, {each['seconds']} s\n\n"
        + "".join(
            f"    {line}\n" for line in each["shown"].replace(str(Path.home()), "~").splitlines()
        )
        + "\n"
        for name, each in results.items()
    )


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default="runs/check_gpu", help="Where the report and the runs go.")
    add("--minutes", type=float, default=7.9, help="When to stop. The same command then resumes.")
    add("--only", nargs="+", choices=NAMES, default=NAMES, help="The checks to run.")
    add("--small", action="store_true", help="Rehearse at a size that suits a CPU.")
    return run_command(partial(_run, parser.parse_args(argv)))

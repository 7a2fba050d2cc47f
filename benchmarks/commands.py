"""Whole processes, start-up and compilation included: time to a loss, and preparing a corpus."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import Result
from gpt1_jax.errors import RunError
from gpt1_jax.storage.run_folder import RunFolder

SCRIPTS = Path(__file__).parents[1] / "scripts"
GPT1 = Path(sys.executable).with_name("gpt1")
UNTUNED_SEEDS = (101, 102, 103)


def run_cold(result: Result, scratch: Path, *command: object) -> None:
    """Adds the seconds that a command takes with an empty cache, and its peak memory."""
    with tempfile.TemporaryDirectory(dir=scratch) as cache, tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), env=os.environ | {"GPT1_CACHE": cache}, stdout=log, stderr=log
        )
        _, status, usage = os.wait4(process.pid, 0)
        result.samples.append(time.perf_counter() - start)
        result.peak_bytes = max(result.peak_bytes, usage.ru_maxrss * 1024)
        if status:
            log.seek(0)
            raise RunError(f"{result.contender} failed:\n{log.read().decode()[-2000:]}")


def time_to_loss(text: Path, scratch: Path) -> list[Result]:
    recipes = [
        ("jax", "shakespeare_cpu_fast", UNTUNED_SEEDS),
        ("jax", "shakespeare_cpu", UNTUNED_SEEDS[:1]),
        ("torch", "shakespeare_cpu", UNTUNED_SEEDS[:1]),
    ]
    results = [Result("time to a loss", f"{side} {preset}", "s") for side, preset, _ in recipes]
    for seed in UNTUNED_SEEDS:
        for (side, preset, seeds), result in zip(recipes, results):
            if seed in seeds:
                out, script = scratch / f"{side}-{preset}-{seed}", SCRIPTS / f"train_{side}.py"
                flags = f"--config={preset}", f"--data.path={text}", f"--train.seed={seed}"
                run_cold(result, scratch, sys.executable, script, *flags, f"--out={out}")
                result.note += f"{RunFolder(out).records()[-1]['val_loss']:.3f} "
    return results


def corpus_scaling(text: Path, scratch: Path) -> list[Result]:
    """100 MB, then 1 GB, of a text repeated as one long line."""
    block, results = text.read_bytes().replace(b"\n", b" "), []
    for tokenizer in "char", "bpe":
        for megabytes in 100, 1000:
            path, out = scratch / "long-line.txt", scratch / "prepared"
            with path.open("wb") as file:
                file.writelines(block for _ in range(round(megabytes * 1e6 / len(block))))
            results.append(Result(f"prepare, {tokenizer}", f"{megabytes} MB", "s"))
            flags = f"--data.path={path}", f"--data.tokenizer={tokenizer}", f"--out={out}"
            run_cold(results[-1], scratch, GPT1, "prepare", *flags)
            shutil.rmtree(out)
    return results

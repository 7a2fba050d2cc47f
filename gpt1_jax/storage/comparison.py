"""Several runs side by side: a table of what differs, and their curves."""

import logging
import math
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpt1_jax.config import dotted
from gpt1_jax.config.wording import duration
from gpt1_jax.errors import require
from gpt1_jax.storage.atomic import replacing
from gpt1_jax.storage.charts import smoothed_losses
from gpt1_jax.storage.run_folder import RunFolder, StepLog, best_validation

log = logging.getLogger(__name__)

LONGEST_PAUSE = 100  # steps' worth of time, and a minute; a longer gap is a run that was stopped
SCORES = {"val_score": "score", "val_bits_per_byte": "bits a byte", "val_loss": "loss"}


@dataclass(frozen=True)
class Run:
    name: str
    settings: dict[str, Any]  # by dotted key
    records: list[StepLog]
    parameters: int | None

    @property
    def score_key(self) -> str | None:
        best = best_validation(self.records) or {}
        return next((key for key in SCORES if key in best), None)

    @property
    def score_name(self) -> str:
        key = self.score_key
        return self.settings["run.task.metric"] if key == "val_score" else SCORES.get(key or "", "")

    def seconds(self) -> np.ndarray:
        """Each step's time since the first, less the time for which the run stood still."""
        gaps = np.diff([record["time"] for record in self.records])
        longest = 60 + LONGEST_PAUSE * gaps.mean(where=gaps <= np.median(gaps)) if len(gaps) else 0
        return np.cumsum([0, *np.where(gaps > longest, 0, gaps)])


def read_run(name: str) -> Run:
    folder = RunFolder(Path(name).expanduser())
    require(folder.exists(), f"{name} is no run folder: it has no config.yaml of ours.")
    records = folder.records()
    require(records, f"{name} has taken no step yet.")
    weights = folder.read_model(lazily=True).weights if folder.has_weights() else {}
    return Run(
        name,
        dotted(folder.settings()),
        records,
        sum(math.prod(x.shape) for x in weights.values()) or None,
    )


def table_lines(runs: list[Run]) -> list[str]:
    """A column for each run."""
    keys = [key for key in runs[0].settings if not key.startswith("run.")]
    rows = [["", *(run.name for run in runs)]]
    for key in "run.framework", "run.network", *keys:
        values = [str(run.settings.get(key)) for run in runs]
        rows += [[key.removeprefix("run."), *values]] if len(set(values)) > 1 else []
    results = [_results(run) for run in runs]
    rows += [[name, *(each[name] for each in results)] for name in results[0]]
    _report_unlike_scores(runs)
    widths = [max(map(_columns, cells)) for cells in zip(*rows)]
    return [
        "  ".join(
            cell + " " * (width - _columns(cell)) for cell, width in zip(row, widths)
        ).rstrip()
        for row in rows
    ]


def plot(runs: list[Run], path: Path) -> None:
    """The training loss above the validation score, against steps and against time."""
    import matplotlib
    from matplotlib.figure import Figure

    fonts, labels = _fonts_and_labels([run.name for run in runs])
    with matplotlib.rc_context({"font.family": fonts, "text.parse_math": False}):
        figure = Figure(figsize=(10, 7), layout="constrained")
        grid = figure.subplots(2, 2, sharex="col", sharey="row")
        for number, run in enumerate(runs):
            steps, seconds = [record["step"] for record in run.records], run.seconds()
            scored = [(x["step"], x[run.score_key]) for x in run.records if run.score_key in x]
            # Dashes let a curve show through one on top of it, as PyTorch's lies on JAX's.
            style = {"color": f"C{number}", "linestyle": "--" if number % 2 else "-"}
            for (by_step, by_time), points, marker in zip(
                grid, [smoothed_losses(run.records), scored], ["", "o"]
            ):
                x, y = np.array(points).reshape(-1, 2).T
                by_step.plot(x, y, marker=marker, markersize=4, **style)
                by_time.plot(np.interp(x, steps, seconds), y, marker=marker, markersize=4, **style)
        names = dict.fromkeys(run.score_name for run in runs if run.score_name)
        grid[0, 0].set(ylabel="training loss, for each token")
        grid[1, 0].set(xlabel="step", ylabel=f"held out: {' or '.join(names)}")
        grid[1, 1].set(xlabel="seconds")
        grid[0, 1].legend(grid[0, 1].lines, labels)
        for axes in grid.flat:
            axes.grid(alpha=0.3)
        with replacing(path) as partial:
            figure.savefig(partial, format=path.suffix[1:].lower())


def _results(run: Run) -> dict[str, str]:
    best, last = best_validation(run.records), run.records[-1]
    is_counted = all("tokens" in record for record in run.records)
    score = (
        f"{best[str(run.score_key)]:.3f} {run.score_name}, step {best['step']:,}" if best else "-"
    )
    return {
        "parameters": f"{run.parameters:,}" if run.parameters else "-",
        "steps": f"{last['step']:,}",
        "tokens": f"{sum(record['tokens'] for record in run.records):,}" if is_counted else "-",
        "time": duration(run.seconds()[-1]),
        "best": score,
    }


def _report_unlike_scores(runs: list[Run]) -> None:
    scored = [run for run in runs if run.score_key]
    held_out = {run.settings.get("run.held_out") for run in scored}
    if len({run.score_name for run in scored}) > 1:
        log.warning("These runs are scored in different units, which cannot be compared.")
    elif len(scored) > 1 and (len(held_out) > 1 or None in held_out):
        how = (
            "did not all record their held-out text"
            if None in held_out
            else "held out different texts"
        )
        log.warning("These runs %s. To compare them fairly, run gpt1 eval on one file.", how)


def _fonts_and_labels(names: list[str]) -> tuple[list[str], list[str]]:
    """Installed fonts that have the names' characters. A name that none can draw gets a number."""
    from matplotlib import font_manager

    families: list[str] = []
    lacking = {ord(char) for name in names for char in name}
    for file in font_manager.findfont("DejaVu Sans"), *sorted(font_manager.findSystemFonts()):
        try:
            font = font_manager.get_font(file)
            if found := lacking.intersection(font.get_charmap()):
                font_manager.fontManager.addfont(file)  # it may be newer than matplotlib's list
                families, lacking = [*families, font.family_name], lacking - found
        except (RuntimeError, NotImplementedError):  # a font of pictures, such as emoji
            continue
        if not lacking:
            break
    if lacking:
        log.warning(
            "No installed font has %s, so some runs go by their column's number in the plot. "
            "Install one, such as Noto Sans CJK.",
            chr(min(lacking)),
        )
    labels = [x if lacking.isdisjoint(map(ord, x)) else f"run {n}" for n, x in enumerate(names, 1)]
    return list(dict.fromkeys(["DejaVu Sans", *families])), labels


def _columns(text: str) -> int:
    """Its width in a terminal, where a Chinese character takes two columns."""
    return sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text)

"""Notices and progress: a line that is redrawn in a terminal or a notebook, or a plain log."""

import logging
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from textwrap import TextWrapper
from typing import Any, TextIO

from gpt1_jax.config.wording import duration

SECONDS_BETWEEN_LINES = 30
SECONDS_BETWEEN_FRAMES = 0.25
BAR_WIDTH = 12
SCORES = {"val_loss": "loss", "val_bits_per_byte": "bits a byte", "val_score": "score"}


class Display(logging.Handler):
    """Shows the package's log. Calling it with a step's metrics shows the run's progress."""

    def __init__(self) -> None:
        super().__init__()
        self.said: set[str] = set()
        self.drawn = 0  # the width of the line that is being redrawn
        self.first: tuple[int, float] | None = None
        self.shown_at = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        """Says each thing once, though a file may be read several times."""
        if (message := record.getMessage()) not in self.said:
            self.said.add(message)
            self.say(message)

    def say(self, text: str) -> None:
        self.draw("")
        if _stream().isatty():  # or the terminal would break lines inside words
            width = shutil.get_terminal_size().columns
            wrapper = TextWrapper(width, break_long_words=False, break_on_hyphens=False)
            text = "\n".join(map(wrapper.fill, text.split("\n")))
        encoding = getattr(_stream(), "encoding", None) or "utf-8"
        print(
            text.encode(encoding, "backslashreplace").decode(encoding), file=_stream(), flush=True
        )

    def draw(self, line: str) -> None:
        if line or self.drawn:
            line = line[: None if _in_notebook() else shutil.get_terminal_size().columns - 1]
            print(f"\r{line:{self.drawn}}", end="" if line else "\r", file=_stream(), flush=True)
            self.drawn = len(line)

    def count_rows(self, done: int, total: int) -> None:
        now, redraws = time.monotonic(), _in_notebook() or _stream().isatty()
        self.first = first, started = self.first or (done, now)
        pause = SECONDS_BETWEEN_FRAMES if redraws else SECONDS_BETWEEN_LINES
        if first < done < total and now - self.shown_at >= pause:
            self.shown_at, left = now, (total - done) * (now - started) / (done - first)
            line = f"row {done:,}/{total:,}  {duration(left)} left"
            self.draw(f"{_bar(done, total)} {line}") if redraws else self.say(line)

    def __call__(self, record: dict[str, Any], steps: int) -> None:
        step, now = record["step"], time.monotonic()
        self.first = first_step, started = self.first or (step, now)
        redraws = _in_notebook() or _stream().isatty()
        pause = SECONDS_BETWEEN_FRAMES if redraws else SECONDS_BETWEEN_LINES
        scores = [f"{name} {record[key]:.3f}" for key, name in SCORES.items() if key in record]
        if not scores and now - self.shown_at < pause:
            return
        self.shown_at = now
        line, pace = f"step {step:,}/{steps:,}  loss {record['loss']:.3f}", ""
        if first_step < step < steps:
            left = (steps - step) * (now - started) / (step - first_step)
            pace = f"  {record['tokens_per_s']:,.0f} tokens/s  {duration(left)} left"
        if scores:
            self.say(f"{line}  held out: {', '.join(scores)}{'' if redraws else pace}")
        elif redraws:
            self.draw(f"{_bar(step, steps)} {line}{pace}")
        else:
            self.say(line + pace)


@contextmanager
def displayed(always: bool = False) -> Iterator[Display]:
    """Shows the package's notices: `always`, or unless the program has set up logging for them."""
    logger, display = logging.getLogger("gpt1_jax"), Display()
    before = logger.handlers, logger.level, logger.propagate
    if always or not (logger.handlers or logger.level or logger.isEnabledFor(logging.INFO)):
        logger.handlers, logger.propagate = [display], False
        logger.setLevel(logging.INFO)
    display = next((each for each in logger.handlers if isinstance(each, Display)), display)
    try:
        yield display
    finally:
        display.draw("")
        logger.handlers, level, logger.propagate = before
        logger.setLevel(level)


def _bar(done: int, total: int) -> str:
    return f"[{'#' * (BAR_WIDTH * done // total):{BAR_WIDTH}}]"


def _in_notebook() -> bool:
    return type(sys.stdout).__module__.startswith("ipykernel")


def _stream() -> TextIO:
    """Standard error, except in a notebook, which would show it in red."""
    return sys.stdout if _in_notebook() else sys.stderr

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
        left = self._time_left(done, total)
        if left and self._is_due():
            self._show(done, total, f"row {done:,}/{total:,}  {left} left")

    def __call__(self, record: dict[str, Any], steps: int) -> None:
        step = record["step"]
        line, left = (
            f"step {step:,}/{steps:,}  loss {record['loss']:.3f}",
            self._time_left(step, steps),
        )
        pace = f"  {record['tokens_per_s']:,.0f} tokens/s  {left} left" if left else ""
        if scores := [f"{name} {record[key]:.3f}" for key, name in SCORES.items() if key in record]:
            self.shown_at = time.monotonic()
            self.say(f"{line}  held out: {', '.join(scores)}{'' if _redraws() else pace}")
        elif self._is_due():
            self._show(step, steps, line + pace)

    def _time_left(self, done: int, total: int) -> str:
        """At the pace since the first call. Empty at the start and at the end."""
        now = time.monotonic()
        self.first = first, started = self.first or (done, now)
        if not first < done < total:
            return ""
        return duration((total - done) * (now - started) / (done - first))

    def _is_due(self) -> bool:
        pause = SECONDS_BETWEEN_FRAMES if _redraws() else SECONDS_BETWEEN_LINES
        return time.monotonic() - self.shown_at >= pause

    def _show(self, done: int, total: int, line: str) -> None:
        self.shown_at = time.monotonic()
        if _redraws():
            self.draw(f"[{'#' * (BAR_WIDTH * done // total):{BAR_WIDTH}}] {line}")
        else:
            self.say(line)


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


def _redraws() -> bool:
    return _in_notebook() or _stream().isatty()


def _in_notebook() -> bool:
    return type(sys.stdout).__module__.startswith("ipykernel")


def _stream() -> TextIO:
    """Standard error, except in a notebook, which would show it in red."""
    return sys.stdout if _in_notebook() else sys.stderr

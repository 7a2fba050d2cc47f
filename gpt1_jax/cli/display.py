"""A command's notices and errors, on standard error, and its exit status."""

import logging
import os
import sys
from collections.abc import Callable
from typing import Any

from gpt1_jax.errors import RunError, UserError
from gpt1_jax.training.progress import displayed


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def run_command(command: Callable[[], None]) -> int:
    """The exit status: 2 for a user's mistake, 1 for a failed run, 128 + n for a signal."""
    for library in "absl", "asyncio":  # Orbax's, which repeat a failed save for every array
        logging.getLogger(library).setLevel(logging.CRITICAL)
    sys.unraisablehook = _unless_closed_loop
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    sys.stderr = sys.stderr or open(os.devnull, "w", encoding="utf-8")  # noqa: PTH123, SIM115
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        with displayed(always=True):
            command()
        sys.stdout.flush()
    except BrokenPipeError:  # as in `gpt1 predict ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (FileExistsError, NotADirectoryError, IsADirectoryError, PermissionError) as error:
        say(f"error: Cannot use {error.filename}: {error.strerror}. Choose another path.")
        return 2
    except (UserError, RunError, OSError) as error:
        say(f"error: {error}")
        return 2 if isinstance(error, UserError) else 1
    except MemoryError:
        say(
            "error: This machine ran out of memory. docs/limits.md lists the settings that size it."
        )
        return 1
    except KeyboardInterrupt as interrupt:
        say(str(interrupt) or "Interrupted.")
        return 128 + getattr(interrupt, "signal", 2)
    return 0


def _unless_closed_loop(unraisable: Any) -> None:
    """After a save fails, each of TensorStore's other writes complains that nobody awaits it."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)

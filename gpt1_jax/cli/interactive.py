"""`gpt1 generate --interactive`: an answer to each line."""

import sys
from contextlib import suppress
from typing import Any

from gpt1_jax.cli.display import say
from gpt1_jax.errors import UserError


def converse(model: Any, options: dict[str, Any]) -> None:
    at_keyboard = sys.stdin.isatty()
    if at_keyboard:
        with suppress(ImportError):  # Windows has none, and its console edits lines by itself
            import readline  # noqa: F401 (importing it gives `input` editing and a history)
        say("Type a prompt. Ctrl-C stops an answer, and Ctrl-D leaves.")
    while True:
        try:
            prompt = input("> " if at_keyboard and sys.stdout.isatty() else "")
            print_continuation(model, prompt, options)
        except KeyboardInterrupt:
            print()
        except UserError as error:
            say(f"error: {error}")
        except EOFError:
            return


def print_continuation(model: Any, prompt: str, options: dict[str, Any]) -> None:
    """A continuation is shown after its prompt, and a response by itself."""
    shown = "" if model.responds else prompt
    if options["num_samples"] > 1:
        separator = "\n" if model.lines and not model.responds else "\n\n---\n\n"
        print(separator.join(shown + text for text in model.generate(prompt, **options)))
        return
    for piece in model.stream(prompt, **options):
        print(shown + piece, end="", flush=True)
        shown = ""
    print(shown, flush=True)

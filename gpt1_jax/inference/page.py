"""An inspection as a table for the terminal, and as a page that needs no other file."""

import base64
import json
import math
from collections.abc import Iterator
from importlib.resources import files

import numpy as np

from gpt1_jax.inference.inspection import Inspection


def table_lines(seen: Inspection) -> Iterator[str]:
    """Each token, the bits of surprise that it caused, and the likeliest tokens after it."""
    tokens = [repr(token) for token in seen.tokens]
    width = max(map(_columns, [*tokens, "token"]))
    yield f"{'token':{width}}   bits  likeliest next"
    for token, bits, guesses in zip(tokens, _surprise(seen), seen.guesses[-1]):
        likeliest = "  ".join(f"{guess!r} {share:.0%}" for guess, share in guesses[:3])
        shown = "" if bits is None else f"{bits:.1f}"
        yield f"{token}{' ' * (width - _columns(token))}  {shown:>5}  {likeliest}"


def page(seen: Inspection) -> str:
    layers, heads, length, _ = seen.attention.shape
    # A byte for each weight that is not masked keeps the page small.
    triangles = np.round(255 * seen.attention[:, :, *np.tril_indices(length)]).astype(np.uint8)
    data = {
        "tokens": seen.tokens,
        "bits": _surprise(seen),
        "guesses": [[[(t, round(p, 3)) for t, p in at] for at in layer] for layer in seen.guesses],
        "layers": layers,
        "heads": heads,
        "attention": base64.b64encode(triangles.tobytes()).decode(),
    }
    # With no "<" left in the data, a prompt cannot close the script element that holds it.
    escaped = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return files(__package__).joinpath("page.html").read_text("utf-8").replace("@DATA@", escaped)


def _surprise(seen: Inspection) -> list[float | None]:
    return [None, *(round(-x / math.log(2), 2) + 0.0 for x in seen.log_probs[1:].tolist())]


def _columns(text: str) -> int:
    """A Chinese character is twice as wide as a letter."""
    return len(text) + sum(char >= "\u2e80" for char in text)

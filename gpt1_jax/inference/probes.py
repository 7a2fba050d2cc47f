"""Each fast path beside the plain one, on a small input. self_check.py runs this as a program."""

import sys
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gpt1_jax.config import ModelConfig, nested
from gpt1_jax.data.batch import Batch
from gpt1_jax.data.tokenizer import Tokenizer
from gpt1_jax.inference.trained_model import Model
from gpt1_jax.model.fast.backend import QUICK_COMPILATION, Backend
from gpt1_jax.model.functions import initial_weights
from gpt1_jax.model.gpt import GPT, Operations, Visibility
from gpt1_jax.model.losses import Objective

TOLERANCE = 0.05  # of an array's largest magnitude; rounding to 16 bits stays well below it
LETTERS = "abcdefghijklmnopqrstuvwxyz"
SMALL = ModelConfig(layers=1, width=64, heads=2, context=32, vocab_size=200, init_std=0.1)


def fault_of(path: str, dtype: str, head_size: int) -> str:
    """One line on what is wrong with the path, or nothing."""
    try:
        if path == "graph":
            plain, fast = (_text(Backend(dtype, loops_in_graph=each)) for each in (False, True))
            return "" if fast == plain else "it gives another text"
        if path == "gradients":
            backend = Backend(dtype, logits_at_once=5000, vocab_multiple=128)
            results = map(_loss_and_gradients, (backend, Operations()))
        else:
            backend = Backend(dtype, path)  # type: ignore[arg-type]
            results = map(partial(_attention, head_size), (backend, Operations()))
        error = np.max(jax.tree.leaves(jax.tree.map(_error, *results)))
        return "" if error <= TOLERANCE else f"it is off by {error:.0%}"
    except Exception as error:  # a compiler may raise anything
        return f"{type(error).__name__}: {' '.join(str(error).split()):.150}"


def _error(fast: Any, plain: Any) -> float:
    return float(np.abs(np.float32(fast) - plain).max() / np.abs(plain).max())


def _attention(head_size: int, ops: Operations) -> list:
    """Outputs and gradients: for running text, and for packed rows with dropout."""
    rng, places = np.random.default_rng(0), np.tile(np.arange(192), (2, 1))
    qkv, d_out = (rng.normal(size=(2, 192, *each, head_size)) for each in [(3, 2), (2,)])
    packed = Visibility(None, jnp.asarray(1 + places // 100), jnp.asarray(places % 100 // 40))

    @partial(jax.jit, compiler_options=QUICK_COMPILATION)
    def run(qkv: jax.Array, d_out: jax.Array) -> list:
        results = []
        for visible, rate in (Visibility(), 0.0), (Visibility(), 0.1), (packed, 0.1):
            out, pull = jax.vjp(partial(ops.attend, visible=visible, rate=rate, seed=1), qkv)
            results += [out, *jnp.unstack(pull(d_out)[0], axis=2)]
        return results

    return run(jnp.asarray(qkv, ops.dtype), jnp.asarray(d_out, ops.dtype))


def _loss_and_gradients(ops: Operations) -> Any:
    ids, target = np.random.default_rng(0).integers(SMALL.vocab_size, size=(2, 2, SMALL.context))
    objective = jax.value_and_grad(Objective(GPT(SMALL, ops)))
    # With totals of 1 the loss is a sum, whose gradients are large enough for float16.
    batch, totals = Batch(ids, target, np.ones(ids.shape, np.float32)), np.ones(2, np.float32)
    return jax.jit(objective, compiler_options=QUICK_COMPILATION)(_params(), batch, None, totals)


def _text(ops: Backend) -> list[str]:
    model = Model(GPT(SMALL, ops), _params(), Tokenizer.of_characters([LETTERS]))
    return model.generate("a", max_new_tokens=20, min_new_tokens=20, top_k=10, top_p=0.9, seed=0)


def _params() -> dict:
    return nested(initial_weights(GPT(SMALL)))


if __name__ == "__main__":
    print(fault := fault_of(sys.argv[1], sys.argv[2], int(sys.argv[3])))
    sys.exit(bool(fault))

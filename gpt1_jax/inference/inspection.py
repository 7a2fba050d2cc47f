"""What goes on inside the network as it reads a text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import NDArray

from gpt1_jax.data.batching import padded_length
from gpt1_jax.data.datasets import Example, Examples
from gpt1_jax.data.tables.task_inputs import Tally, encode_rows
from gpt1_jax.data.tokenizer import Tokenizer
from gpt1_jax.errors import require
from gpt1_jax.inference.evaluator import Evaluator
from gpt1_jax.inference.prompts import Framing
from gpt1_jax.model.functions import to_logits
from gpt1_jax.model.gpt import GPT, Operations
from gpt1_jax.model.losses import log_probs_of

GUESSES = 5


@dataclass(frozen=True, eq=False)
class Inspection:
    tokens: list[str]
    ids: list[int]
    # The embeddings, then each block's output. The last is what the head reads.
    hidden_states: Float[NDArray, "L+1 T D"] = field(repr=False)
    attention: Float[NDArray, "L H T T"] = field(repr=False)  # by query, then by key
    log_probs: Float[NDArray, " T"] = field(repr=False)  # nothing predicts the first, which is NaN
    # The likeliest next tokens and their probabilities, if the head read each hidden state.
    guesses: list[list[list[tuple[str, float]]]] = field(repr=False)


def inspect_text(network: GPT, params: dict, framing: Framing, text: str) -> Inspection:
    require(text, "Give a text to inspect.")
    ids, tokenizer = framing.encode_prompt(text), framing.tokenizer
    padding = padded_length(len(ids), framing.config.context) - len(ids)
    plain = network.clone(ops=Operations())
    found = jax.device_get(_inspect(plain, params, np.pad(np.int32(ids), (0, padding))))  # type: ignore
    states, attention, log_probs, guessed, shares = found
    length = len(ids)
    names = {id_: _token_text(tokenizer, id_) for id_ in {*ids, *guessed.ravel().tolist()}}
    guesses = [
        [[(names[id_], share) for id_, share in zip(*each)] for each in zip(*layer)]
        for layer in zip(guessed[:, :length].tolist(), shares[:, :length].tolist())
    ]
    return Inspection(
        [names[id_] for id_ in ids],
        ids,
        states[:, :length],
        attention[..., :length, :length],
        np.append(np.float32("nan"), log_probs[: length - 1]),
        guesses,
    )


def embed_texts(
    evaluator: Evaluator, framing: Framing, texts: Sequence[str]
) -> Float[NDArray, "N D"]:
    """A text that is longer than the context is read in parts, and all its tokens count alike."""
    prefix = np.array(framing.prefix, np.int32)
    room, parts, owners = max(1, framing.config.context - len(prefix)), [], []
    cells = [[text.replace("\r\n", "\n")] for text in texts]
    tally = Tally("the texts")
    encoded = [ids for [ids] in encode_rows(cells, framing.tokenizer, tally)]
    tally.report()
    for index, ids in enumerate(encoded):
        require(len(ids), f"Text {index + 1} is empty, so it has no hidden state.")
        for start in range(0, len(ids), room):
            # An example needs a token to predict. That one is not fed, and is ignored here.
            parts.append(Example(np.append(prefix, ids[start : start + room]), (ids[:1],)))
            owners.append(index)
    sums = np.zeros((len(texts), framing.config.width), np.float32)
    if parts:
        np.add.at(
            sums, owners, evaluator.summed_states(Examples(parts, fit_shapes=False), len(prefix))
        )
    return sums / np.array([len(ids) for ids in encoded], np.float32)[:, None]


@partial(jax.jit, static_argnums=0)
def _inspect(network: GPT, params: dict, ids: Int[Array, " T"]) -> tuple[Array, ...]:
    attention: list[Array] = []

    class Recording(Operations):
        def attention_weights(self, q: Array, k: Array, mask: Array) -> Array:
            attention.append(super().attention_weights(q, k, mask))
            return attention[-1]

    variables = {"params": params}
    result: Any = network.clone(ops=Recording()).apply(
        variables, ids[None], mutable="intermediates"
    )
    (last, _), kept = result
    earlier = kept.get("intermediates", {}).get("block_inputs", ())
    finished = [network.apply(variables, x, method="finish") for x in earlier]

    def guess(hidden: Float[Array, "T D"]) -> tuple[Array, Array, Array]:
        logits = to_logits(network, params, hidden)
        shares, guessed = jax.lax.top_k(jax.nn.softmax(logits), min(GUESSES, logits.shape[-1]))
        return log_probs_of(logits, jnp.roll(ids, -1)), guessed, shares

    log_probs, guessed, shares = jax.lax.map(guess, jnp.concatenate([*finished, last]))  # type: ignore
    maps = jnp.concatenate(attention) if attention else jnp.zeros((0, 0, len(ids), len(ids)))
    return jnp.concatenate([*earlier, last]), maps, log_probs[-1], guessed, shares


def _token_text(tokenizer: Tokenizer, id_: int) -> str:
    """A token that is only a part of a character is shown as the vocabulary spells it."""
    text = tokenizer.pipeline.decode([id_], skip_special_tokens=False)
    return text if text and "\ufffd" not in text else tokenizer.pipeline.id_to_token(id_) or ""

"""Sampling with no cache: the whole window goes through the network for every token."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gpt1_jax.config.inference import Sampling
from gpt1_jax.config.schema import is_completion
from gpt1_jax.data.tokenizer import Tokenizer
from gpt1_jax.errors import require
from gpt1_jax.inference.prompts import Continuation, Framing, random_streams
from gpt1_torch.gpt import GPT


def probabilities(logits: Tensor, options: Sampling) -> Tensor:
    """One token's distribution, after the temperature and the cuts."""
    shares = ((logits - logits.max()) / max(options.temperature, 1e-30)).softmax(-1)
    ranked = shares.sort(descending=True).values[: options.top_k or None]
    ranked_before = (ranked.cumsum(0) - ranked) / ranked.sum()
    kept = ranked[ranked_before < options.top_p] if options.top_p < 1 else ranked
    shares = shares * (shares >= kept[-1]) * (shares >= options.min_p * ranked[0])
    return shares / shares.sum()


@torch.no_grad()
def generate(
    network: GPT, tokenizer: Tokenizer, prompt: str = "", lines: bool | None = None, **settings: Any
) -> str:
    """A continuation; for a seed, the one that gpt1_jax draws. `lines` overrides the run's."""
    lines = network.lines if lines is None else lines
    device, context = network.token_embedding.weight.device, network.positions
    responds = is_completion(network.task)
    framing = Framing(replace(network.config, context=context), tokenizer, lines, responds)
    options = Sampling(**settings)
    require(options.num_beams == options.num_samples == 1, "The reference draws one sample.")
    ids = framing.encode_prompt(prompt)
    window, text = ids, Continuation(framing, ids, options.stop)
    [stream] = random_streams([ids], options.seed)
    pieces = []
    for made in range(options.max_new_tokens):
        banned = torch.tensor(framing.banned(may_end=made >= options.min_new_tokens))
        if len(window) > context:
            window = window[-max(1, context // 2) :]
        logits = network.logits(network(torch.tensor([window], device=device))[0, -1]).cpu()
        seen, penalty = logits[ids], options.repetition_penalty
        logits[ids] = torch.where(seen > 0, seen / penalty, seen * penalty)
        running = probabilities(logits.masked_fill(banned, -torch.inf), options).cumsum(0)
        token = int((running > stream.random(dtype="float32") * running[-1]).int().argmax())
        ids, window = [*ids, token], [*window, token]
        pieces.append(text.add([token]))
        if text.has_ended:
            break
    return "".join(pieces) + text.add([], is_last=True)

"""Continuations of prompts, whole or piece by piece."""

from collections.abc import Iterator, Sequence

import numpy as np

from gpt1_jax.config.inference import Sampling
from gpt1_jax.data.batching import round_up
from gpt1_jax.errors import require
from gpt1_jax.inference.beam_search import beam_search
from gpt1_jax.inference.decoder import MOST_STEPS, Decoder, rows_that_fit
from gpt1_jax.inference.prompts import Continuation, Framing, random_streams
from gpt1_jax.inference.sampling import Sampler
from gpt1_jax.model.gpt import GPT

MOST_ROWS = 64


def generate_pieces(
    network: GPT,
    params: dict,
    framing: Framing,
    prompts: Sequence[str],
    options: Sampling,
    eager: bool = False,
) -> Iterator[tuple[int, str]]:
    """(row, text) pairs, with `num_samples` rows for each prompt. `eager` yields at every token."""
    encoded = [framing.encode_prompt(prompt) for prompt in prompts]
    rows = [ids for ids in encoded for _ in range(options.num_samples)]
    texts = [Continuation(framing, ids, options.stop) for ids in rows]
    if options.num_beams > 1:
        for index, prompt in enumerate(encoded):
            found = search_ids(network, params, framing, prompt, options)[: options.num_samples]
            for row, ids in enumerate(found, index * options.num_samples):
                yield row, texts[row].add(ids, is_last=True)
        return

    streams = random_streams(rows, options.seed)
    steps = 1 if eager else 8 if options.stop else MOST_STEPS
    by_length = sorted(range(len(rows)), key=lambda row: len(rows[row]))
    longest = max(map(len, rows), default=0) + options.max_new_tokens
    at_once = min(MOST_ROWS, round_up(rows_that_fit(network, framing.config, longest) + 1) // 2)
    for first in range(0, len(rows), at_once):
        group = by_length[first : first + at_once]
        starts, draws = [rows[row] for row in group], [streams[row] for row in group]
        for tokens in sample_ids(network, params, framing, starts, draws, options, steps):
            yield from ((row, texts[row].add(ids)) for row, ids in zip(group, tokens))
            if all(texts[row].has_ended for row in group):
                break
        yield from ((row, texts[row].add([], is_last=True)) for row in group)


def sample_ids(
    network: GPT,
    params: dict,
    framing: Framing,
    prompts: list[list[int]],
    streams: Sequence[np.random.Generator],
    options: Sampling,
    steps: int = MOST_STEPS,
) -> Iterator[list[list[int]]]:
    """Up to `steps` new ids for each prompt at a time. Rows run on past their end token."""
    # Spare rows repeat the first, so that they end with it.
    rows = [*range(len(prompts))] + [0] * (round_up(len(prompts), bits=2) - len(prompts))
    left = options.max_new_tokens
    decoder = Decoder(network, params, [prompts[row] for row in rows], left, framing)
    sampler = Sampler.of(options)
    uniforms = np.empty((0, len(rows)), np.float32)
    while left:
        if not len(uniforms):
            drawn = np.stack([stream.random(MOST_STEPS, np.float32) for stream in streams], axis=1)
            uniforms = drawn[:, rows]
        owed = max(0, options.min_new_tokens - (options.max_new_tokens - left))
        decoder.allow_end(not owed)
        tokens = decoder.sample(sampler, uniforms[: min(steps, owed or left)], framing.end_id)
        uniforms, left = uniforms[tokens.shape[1] :], left - tokens.shape[1]
        yield tokens[: len(prompts)].tolist()


def search_ids(
    network: GPT, params: dict, framing: Framing, prompt: list[int], options: Sampling
) -> list[list[int]]:
    require(options.num_beams < framing.tokenizer.vocab_size, "num_beams exceeds the vocabulary.")
    most = rows_that_fit(network, framing.config, len(prompt) + options.max_new_tokens)
    require(
        options.num_beams <= most,
        f"At this length and on this machine, the limit is {most} beams, whose cache fills "
        "gigabytes. Lower num_beams or max_new_tokens.",
    )
    beams = [prompt] * options.num_beams
    decoder = Decoder(network, params, beams, options.max_new_tokens, framing)
    return beam_search(decoder, options, framing.end_id)

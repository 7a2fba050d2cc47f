"""Beam search, with the scoring and stopping rules of transformers' default."""

import numpy as np

from gpt1_jax.config.inference import Sampling
from gpt1_jax.inference.decoder import Decoder
from gpt1_jax.inference.sampling import Sampler


def beam_search(decoder: Decoder, options: Sampling, end_id: int) -> list[list[int]]:
    """The best continuations, best first. The decoder holds one prompt, once for each beam."""
    width, sampler = options.num_beams, Sampler.of(options)
    beams: list[list[int]] = [[] for _ in range(width)]
    scores = np.full(width, -np.inf, np.float32)
    scores[0] = 0  # the beams start equal, so only one may branch
    finished: list[tuple[float, list[int]]] = []

    for length in range(1, options.max_new_tokens + 1):
        decoder.allow_end(length > options.min_new_tokens)
        totals = (scores[:, None] + decoder.log_probs(sampler)).ravel()
        # Twice the width leaves enough to go on with, even if every beam ends here.
        best = np.argpartition(-totals, 2 * width - 1)[: 2 * width]
        best = best[np.argsort(-totals[best], kind="stable")]
        parents, tokens = np.divmod(best, len(totals) // width)
        candidates = [[*beams[parent], int(token)] for parent, token in zip(parents, tokens)]
        normalised = totals[best] / length**options.length_penalty

        is_last = length == options.max_new_tokens
        for rank in range(width):
            if (is_last or tokens[rank] == end_id) and np.isfinite(normalised[rank]):
                finished.append((normalised[rank], candidates[rank]))
        finished = sorted(finished, key=lambda pair: -pair[0])[:width]

        going = np.flatnonzero(tokens != end_id)[:width]
        if is_last or (len(finished) == width and normalised[going[0]] <= finished[-1][0]):
            break
        beams, scores = [candidates[rank] for rank in going], totals[best[going]]
        decoder.reorder(parents[going])
        decoder.append(tokens[going, None])
    return [ids for _, ids in finished] or [[]] * width

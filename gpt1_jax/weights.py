"""Names, shapes and initial values of the weights, in NumPy, so both frameworks share them."""

import math

import numpy as np
from numpy.typing import NDArray

from gpt1_jax.config import ModelConfig, Task, require

Weights = dict[str, NDArray]  # by dotted name, such as "blocks_0.attention.qkv.weight"

FREQUENCY_BIAS = 0.5  # anything from 0.3 to 1 works as well


def weight_shapes(config: ModelConfig, task: Task | None = None) -> dict[str, tuple[int, ...]]:
    width, hidden = config.width, config.hidden_width
    embeddings = {"token_embedding": config.vocab_size, "position_embedding": config.context}
    if not config.tied_head:
        embeddings["head"] = config.vocab_size
    block = {
        "attention.qkv": (3 * width, width),
        "attention.out": (width, width),
        "attention_norm": (width,),
        "mlp.up": (hidden, width),
        "mlp.down": (width, hidden),
        "mlp_norm": (width,),
    }
    layers = {f"blocks_{i}.{name}": block[name] for i in range(config.layers) for name in block}
    if config.norm == "pre":
        layers["final_norm"] = (width,)
    if task:
        layers["task_head"] = (task.outputs, width)

    shapes: dict[str, tuple[int, ...]] = {
        f"{name}.weight": (count, width) for name, count in embeddings.items()
    }
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def count_parameters(config: ModelConfig, task: Task | None = None) -> int:
    return sum(map(math.prod, weight_shapes(config, task).values()))


def initial_weights(
    config: ModelConfig, seed: int = 0, task: Task | None = None, start: Weights | None = None
) -> Weights:
    """Normal matrices, unit gains and zero biases, wherever `start` has nothing to offer.

    Embeddings in `start` may have too few rows, as fine-tuning adds tokens.
    """
    rng = np.random.default_rng(seed)
    weights = {}
    for name, shape in weight_shapes(config, task).items():
        known = (start or {}).get(name, np.empty((0, *shape[1:]), np.float32))
        missing = (shape[0] - len(known), *shape[1:])
        if len(shape) == 2:
            fresh = rng.standard_normal(missing, np.float32) * np.float32(config.init_std)
        else:
            fresh = np.full(missing, name.endswith("weight"), np.float32)
        weights[name] = np.concatenate([known, fresh]) if len(fresh) else known
    return weights


def start_at_frequencies(weights: Weights, config: ModelConfig, shares: NDArray) -> None:
    """Change new `weights` so that they predict each token with its share of the corpus.

    Frequencies are the first thing that a model learns, and GPT has no output bias to hold them.
    Left alone, every sublayer learns to add one large vector to all positions. In a post-LN model
    each LayerNorm then shrinks what tells the tokens apart, until no gradient gets through and
    the loss stalls. Here the last LayerNorm's bias and the head make that output bias between
    them, which leaves the sublayers nothing to gain.
    """
    last_norm = "final_norm" if config.norm == "pre" else f"blocks_{config.layers - 1}.mlp_norm"
    head = weights["token_embedding.weight" if config.tied_head else "head.weight"]
    logits = np.log(shares) - np.log(shares).mean()
    # A normalized vector sums to 0, so a row's mean meets only the bias.
    weights[f"{last_norm}.bias"] += FREQUENCY_BIAS
    head += logits[:, None] / (FREQUENCY_BIAS * config.width) - head.mean(axis=1, keepdims=True)


def check_shapes(
    found: dict[str, tuple[int, ...]], expected: dict[str, tuple[int, ...]], origin: object
) -> None:
    for name, shape in expected.items():
        require(name in found, f"{origin} lacks the weight {name}, which its config calls for.")
        require(
            found[name] == shape,
            f"In {origin}, {name} has the shape {found[name]}, but its config calls for {shape}.",
        )


def is_decayed(shape: tuple[int, ...]) -> bool:
    """Weight decay spares biases and LayerNorm gains."""
    return len(shape) > 1


def is_block_matrix(name: str, shape: tuple[int, ...]) -> bool:
    """What Muon trains. Embeddings and heads are tables, not maps between hidden states."""
    return name.startswith("blocks_") and len(shape) == 2

"""Estimates of memory and work, so that a run that cannot fit is refused before it starts."""

from pathlib import Path

import psutil

from gpt1_jax.config import ModelConfig, require
from gpt1_jax.weights import count_parameters


def host_memory() -> int:
    limit = Path("/sys/fs/cgroup/memory.max")  # a container's share
    allowed = limit.read_text().strip() if limit.exists() else "max"
    total = psutil.virtual_memory().total
    return min(total, int(allowed)) if allowed.isdigit() else total


def state_bytes(config: ModelConfig) -> int:
    """Weights, two moments, and gradients twice over: a slice's and the running sum."""
    return 5 * 4 * count_parameters(config)


def activation_bytes(config: ModelConfig, length: int, remat: bool = False) -> int:
    """What the backward pass keeps of one token in a row of `length`, in float32."""
    block = 4 * (12 * config.width + 4 * config.hidden_width + 2 * config.heads * length)
    return 2 * block + 4 * config.width * config.layers if remat else block * config.layers


def training_flops(config: ModelConfig, length: int) -> int:
    """For one token, forwards and backwards, counting only the causal half of attention."""
    width = config.width
    matrices = config.layers * (4 * width + 2 * config.hidden_width) + config.vocab_size
    return 6 * width * (matrices + config.layers * length)


def require_weights_fit(config: ModelConfig) -> None:
    needed = 4 * count_parameters(config)
    require(
        needed <= host_memory(),
        f"A model of {count_parameters(config):,} parameters needs {gigabytes(needed)} for its "
        f"weights alone, and this machine has {gigabytes(host_memory())}. "
        "Lower model.width, model.layers or model.context, or choose a smaller model.",
    )


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.2f} GB"

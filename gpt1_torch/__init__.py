"""The reference: GPT-1 in plain PyTorch, with no shortcuts, that gpt1_jax is checked against."""

from gpt1_torch.gpt import GPT
from gpt1_torch.sampling import generate
from gpt1_torch.weights import from_weights, load, to_weights

__all__ = ["GPT", "from_weights", "generate", "load", "to_weights"]

"""The reference: GPT-1 in plain PyTorch, with no shortcuts, that gpt1_jax is checked against."""

from gpt1_torch.gpt import GPT, MLP, Attention, Block
from gpt1_torch.sampling import generate
from gpt1_torch.weights import from_weights, load, to_weights

__all__ = ["GPT", "MLP", "Attention", "Block", "from_weights", "generate", "load", "to_weights"]

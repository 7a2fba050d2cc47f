"""Between the reference's modules and the NumPy weights that both frameworks store."""

import os

import torch

from gpt1_jax.config import ModelConfig, Task
from gpt1_jax.data.tokenizer import Tokenizer
from gpt1_jax.storage.models import read_model
from gpt1_jax.weights import Weights
from gpt1_torch.gpt import GPT


def from_weights(config: ModelConfig, weights: Weights, task: Task | None = None) -> GPT:
    """A network in evaluation mode, with its own copy of `weights`."""
    with torch.device("meta"):
        network = GPT(config, task)
    state = {
        name.replace("blocks_", "blocks."): torch.tensor(weight).contiguous()
        for name, weight in weights.items()
    }
    network.load_state_dict(state, assign=True)
    return network.eval()


def to_weights(network: GPT) -> Weights:
    return {name: weight.detach().cpu().numpy().copy() for name, weight in named(network).items()}


def named(network: GPT) -> dict[str, torch.nn.Parameter]:
    return {name.replace("blocks.", "blocks_"): p for name, p in network.named_parameters()}


def load(name: str | os.PathLike) -> tuple[GPT, Tokenizer]:
    """Open a run folder, a Hugging Face format folder or a model on the hub."""
    stored = read_model(name)
    network = from_weights(stored.config, stored.weights, stored.task)
    network.lines, network.positions = stored.lines, stored.usable_context
    return network, stored.tokenizer

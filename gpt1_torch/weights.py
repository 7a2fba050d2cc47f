"""Between the reference's modules and the NumPy weights that both frameworks store."""

import os
import re
from contextlib import nullcontext

import torch

from gpt1_jax.config import ModelConfig, Task
from gpt1_jax.config.parameters import Weights
from gpt1_jax.config.wording import listed
from gpt1_jax.data.tokenizer import Tokenizer
from gpt1_jax.errors import require
from gpt1_jax.storage.models import read_model
from gpt1_torch.gpt import GPT
from gpt1_torch.modern import Modern


def from_weights(
    config: ModelConfig, weights: Weights, task: Task | None = None, network: type[GPT] = GPT
) -> GPT:
    """A network in evaluation mode, with its own copy of `weights`."""
    # The meta device saves drawing first values, but another class may need its buffers made.
    network = Modern if network is GPT and config.arch == "modern" else network
    with torch.device("meta") if network in (GPT, Modern) else nullcontext():
        module = network(config, task) if task else network(config)
    shapes = {name: tuple(parameter.shape) for name, parameter in named(module).items()}
    unlike = {name for name, _ in shapes.items() ^ {n: w.shape for n, w in weights.items()}.items()}
    require(
        not unlike,
        f"PyTorch's {network.__name__} and these weights differ in the name or shape of "
        f"{listed(sorted(unlike))}. Its parameters must be those of the JAX network.",
    )
    state = {
        name: torch.tensor(weights[jax_name(name)]).contiguous()
        for name, _ in module.named_parameters()
    }
    module.load_state_dict(state, strict=False, assign=True)
    return module.eval()


def to_weights(network: GPT) -> Weights:
    return {name: weight.detach().cpu().numpy().copy() for name, weight in named(network).items()}


def named(network: GPT) -> dict[str, torch.nn.Parameter]:
    return {jax_name(name): parameter for name, parameter in network.named_parameters()}


def jax_name(name: str) -> str:
    """PyTorch calls the first of a list of layers `blocks.0`, and Flax `blocks_0`."""
    return re.sub(r"\.(\d+)", r"_\1", name)


def load(name: str | os.PathLike, network: type[GPT] = GPT) -> tuple[GPT, Tokenizer]:
    """Open a run folder, a Hugging Face format folder or a model on the hub."""
    stored = read_model(name)
    require(
        network is not GPT or not stored.network,
        f"{name} is of the network {stored.network}. Pass its PyTorch twin as network=.",
    )
    module = from_weights(stored.config, stored.weights, stored.task, network)
    module.lines, module.positions = stored.lines, stored.usable_context
    return module, stored.tokenizer

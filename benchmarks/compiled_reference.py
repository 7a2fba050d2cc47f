"""scripts/train_torch.py under torch.compile, with CUDA graphs on a GPU."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from gpt1_torch.losses import lm_loss
from gpt1_torch.train import main


def compiled_loss(mode: str) -> Callable:
    compiled = torch.compile(lm_loss, mode=mode)

    def in_cuda_graphs(network: Any, *arguments: Any) -> torch.Tensor:
        # An earlier slice's gradients lie in the graph's memory, which this slice overwrites.
        for parameter in network.parameters():
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(network, *arguments)

    return in_cuda_graphs if mode == "reduce-overhead" else compiled


if __name__ == "__main__":
    mode = "reduce-overhead" if torch.cuda.is_available() else "default"
    sys.exit(main(sys.argv[1:], compiled_loss(mode)))

"""How the mathematics is computed: the one place that looks at the device."""

from dataclasses import dataclass
from typing import Any, Literal

import jax
from jax.sharding import Mesh

from gpt1_jax.config import ModelConfig, require

# For jax.jit's compiler_options; a CPU ignores them. Trying out matmul kernels about doubles the
# time to compile, and gains little over those that cuBLAS picks by itself.
QUICK_COMPILATION = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
# Loops and branches join the CUDA graph, so that decoding never waits for the host.
LOOPS_IN_GRAPH = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,WHILE,CONDITIONAL"
}


@dataclass(frozen=True)
class Backend:
    """The default is the plain path that the others are tested against."""

    dtype: str = "float32"
    kernel: Literal["hopper", "cudnn"] | None = None  # of fused attention
    query_block: int | None = None  # queries in a block of unfused attention; None is all
    logits_at_once: int | None = None  # the loss's chunk size on a device; None is all
    vocab_multiple: int = 1  # that the loss pads the head to
    remat: bool = False
    mesh: Mesh | None = None  # that rows are split over, as jit cannot split our kernel by itself

    def __str__(self) -> str:
        unfused = f"attention in blocks of {self.query_block}" if self.query_block else "plain"
        attention = {
            "hopper": "Hopper flash attention",
            "cudnn": f"cuDNN attention without dropout or packing, else {unfused}",
            None: unfused,
        }
        parts = [
            self.dtype,
            attention[self.kernel],
            "chunked loss" if self.logits_at_once else "",
            "remat" if self.remat else "",
        ]
        return ", ".join(filter(None, parts))


def choose_backend(
    model: ModelConfig, device: Any, precision: str = "auto", remat: bool = False
) -> Backend:
    if device.platform == "cpu":
        dtype = "float32" if precision == "auto" else precision
        # Few logits stay in the cache, but each chunk also passes over the whole head's gradient.
        logits_at_once = 2**21 if model.vocab_size * model.width <= 2**20 else 2**25
        return Backend(dtype, query_block=128, logits_at_once=logits_at_once, remat=remat)

    capability = str(getattr(device, "compute_capability", ""))
    is_nvidia = capability.replace(".", "").isdigit()
    has_bfloat16 = not is_nvidia or float(capability) >= 8  # Ampere and later
    require(
        has_bfloat16 or precision != "bfloat16",
        f"{device.device_kind} has no bfloat16. Leave the precision on auto.",
    )
    dtype = precision if precision != "auto" else "bfloat16" if has_bfloat16 else "float32"
    kernel: Literal["hopper", "cudnn"] | None = None
    if is_nvidia and dtype == "bfloat16":
        # Only where our kernel has trained on a card. Pallas 0.10 defaults to another lowering.
        if capability == "9.0" and model.head_size in (32, 64) and jax.__version_info__ >= (0, 11):
            kernel = "hopper"
        elif model.head_size in range(8, 129, 8):
            kernel = "cudnn"
    return Backend(dtype, kernel, 128, 2**29, vocab_multiple=128, remat=remat)

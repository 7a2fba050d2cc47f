"""How the mathematics is computed: the one place that looks at the device."""

from dataclasses import dataclass
from typing import Any

from gpt1_jax.config import ModelConfig, require


@dataclass(frozen=True)
class Backend:
    """The default is the plain path that the others are tested against."""

    dtype: str = "float32"
    cudnn: bool = False
    query_block: int | None = None  # queries in a block of attention; None is all
    logits_at_once: int | None = None  # the loss's chunk size on a device; None is all
    remat: bool = False

    def fuses_attention(self, length: int, packed: bool, dropped: bool) -> bool:
        # JAX's public cuDNN entry has no dropout; we give it only whole causal rows.
        return self.cudnn and length % 64 == 0 and not packed and not dropped

    def __str__(self) -> str:
        attention = f"attention in blocks of {self.query_block}" if self.query_block else "plain"
        parts = [
            self.dtype,
            f"cuDNN attention without dropout or packing, else {attention}"
            if self.cudnn
            else attention,
            "chunked loss" if self.logits_at_once else "",
            "remat" if self.remat else "",
        ]
        return ", ".join(filter(None, parts))


def choose_backend(
    model: ModelConfig, device: Any, precision: str = "auto", remat: bool = False
) -> Backend:
    if device.platform == "cpu":
        dtype = "float32" if precision == "auto" else precision
        return Backend(dtype, query_block=128, logits_at_once=2**25, remat=remat)

    capability = str(getattr(device, "compute_capability", ""))
    is_nvidia = capability.replace(".", "").isdigit()
    has_bfloat16 = not is_nvidia or float(capability) >= 8  # Ampere and later
    require(
        has_bfloat16 or precision != "bfloat16",
        f"{device.device_kind} has no bfloat16. Leave the precision on auto.",
    )
    dtype = precision if precision != "auto" else "bfloat16" if has_bfloat16 else "float32"
    cudnn = is_nvidia and dtype == "bfloat16" and model.head_size in range(8, 129, 8)
    return Backend(dtype, cudnn, query_block=128, logits_at_once=2**28, remat=remat)

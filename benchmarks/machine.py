"""What the figures were measured on, and the limits that they are compared with."""

import os
import platform
import re
import time
from collections.abc import Callable
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gpt1_jax import runtime

EXTENSIONS = ("avx2", "avx512f", "avx512_vnni", "avx512_bf16", "amx_bf16", "asimd", "sve", "bf16")


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    name = re.search(r"model name\s*: (.*)", text)
    extensions = ", ".join(each for each in EXTENSIONS if each in runtime.processor_features())
    return f"{name[1] if name else platform.processor()} ({extensions}), {os.cpu_count()} cores"


def describe_machine() -> dict[str, Any]:
    import jax
    import jax.numpy as jnp

    from gpt1_jax.config import ModelConfig
    from gpt1_jax.model.fast.backend import choose_backend
    from gpt1_jax.training.placement import matmul_rate

    device = jax.devices()[0]
    is_gpu = device.platform != "cpu"
    dtype = choose_backend(ModelConfig(), device).dtype
    matrix, times_vector = (
        jnp.ones((2**20 if is_gpu else 2**18, 2**10)),
        jax.jit(lambda matrix: matrix @ matrix[0]),
    )
    packages = [name for name in ("jax", "torch", "transformers", "ctranslate2") if find_spec(name)]
    machine = {
        "hardware": device.device_kind if is_gpu else processor(),
        "gpu": is_gpu,
        "dtype": dtype,
        "versions": {"python": platform.python_version()}
        | {n: metadata.version(n) for n in packages},
        "matmul_flops": {"jax": matmul_rate(dtype)},
        "bandwidth": matrix.nbytes / _fastest(lambda: times_vector(matrix).block_until_ready()),
    }
    if "torch" in packages:
        import torch

        size = 8192 if is_gpu else 2048
        x = torch.randn(size, size, dtype=getattr(torch, dtype), device="cuda" if is_gpu else "cpu")
        machine["matmul_flops"]["torch"] = 2 * size**3 / _fastest(lambda: (x @ x)[0, 0].item())
        if not is_gpu and runtime.has_bfloat16_units():
            x = x.bfloat16()
            seconds = _fastest(lambda: (x @ x)[0, 0].item())
            machine["matmul_flops"]["torch bfloat16"] = 2 * size**3 / seconds
    if not is_gpu and runtime.has_bfloat16_units():
        machine["matmul_flops"]["jax bfloat16"] = matmul_rate("bfloat16")
    return machine


def _fastest(work: Callable[[], object]) -> float:
    seconds = []
    for _ in range(30):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return min(seconds)

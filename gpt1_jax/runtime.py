"""Process-wide settings that speed needs. Nothing here is applied on import."""

import ctypes
import logging
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from gpt1_jax.config import Config
from gpt1_jax.config.wording import gigabytes
from gpt1_jax.errors import require

log = logging.getLogger(__name__)

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8  # from glibc's malloc.h
LARGEST_KEPT_BLOCK = 1 << 28
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def host_memory() -> int:
    """The machine's memory, or the share that a container, Slurm or systemd allows."""
    import psutil

    return min([psutil.virtual_memory().total, *cgroup_limits(Path("/"))])


def cgroup_limits(root: Path) -> Iterator[int]:
    """On Linux, the limit of this process's control group and of each group above it."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text("utf-8").splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):  # version 2, or version 1
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in Path(group.lstrip("/"), name).parents:
                with suppress(OSError, ValueError):  # it has no such file, or says "max"
                    yield int((root / "sys/fs/cgroup" / controllers / folder / name).read_bytes())


@cache
def processor_features() -> frozenset[str]:
    """The processor's extensions, as Linux names them. Other systems report none."""
    info = Path("/proc/cpuinfo")
    text = info.read_text("utf-8") if info.exists() else ""
    listed = re.search(r"(?m)^(?:flags|Features)\s*:(.*)", text)
    return frozenset(listed[1].split() if listed else ())


def has_bfloat16_units() -> bool:
    return not processor_features().isdisjoint({"amx_bf16", "avx512_bf16", "bf16"})


def require_weights_fit(parameters: int) -> None:
    require(
        4 * parameters <= host_memory(),
        f"This model needs about {gigabytes(4 * parameters)} for its weights alone, and this "
        f"machine has {gigabytes(host_memory())}. Lower model.width, model.layers or "
        "model.context, or choose a smaller model.",
    )


def keep_freed_memory() -> None:
    """Tells the C library to keep freed memory, and not to hand it back to the system.

    On a CPU, XLA allocates a step's scratch memory anew each time. Fresh memory is slow, as the
    system has to clear each page when it is first touched.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_ARENA_MAX, 1)
        # The tokenizer's threads would queue for that one arena, and take longer than one alone.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        mallopt(M_TRIM_THRESHOLD, -1)
        # Larger blocks are still returned: keeping them fragments the heap by gigabytes.
        if not mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT_BLOCK):
            mallopt(M_MMAP_THRESHOLD, 1 << 25)  # the most that glibc before 2.35 allows


def return_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def restart_with_huge_pages() -> None:
    """Restarts this process with huge pages, which make very large fresh blocks cheaper.

    The C library reads that setting only as a process starts.
    """
    is_plain_launch = sys.orig_argv[1:] == sys.argv
    if is_plain_launch and "GLIBC_TUNABLES" not in os.environ and platform.libc_ver()[0] == "glibc":
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | HUGE_PAGES)


def configure_training(config: Config) -> None:
    """Applies the settings that JAX reads only once. Call this before JAX's first operation."""
    if config.train.deterministic:
        add_xla_flag("--xla_gpu_deterministic_ops=true")
    keep_freed_memory()


def report_unused_gpu() -> None:
    import jax

    chose_cpu = os.environ.get("JAX_PLATFORMS") or "CUDA_VISIBLE_DEVICES" in os.environ
    if count_nvidia_cards() and not chose_cpu and jax.default_backend() == "cpu":
        log.warning(
            "This machine has an NVIDIA card, but JAX runs on the CPU. To use the card: pip "
            "install 'jax[cuda13]'. Take 'jax[cuda12]' on Colab, with a driver before 580, or "
            "for a card older than the T4, such as a V100 or a P100."
        )


def is_first_host() -> bool:
    """The first host is the one that writes files and logs."""
    import jax

    return jax.process_index() == 0


def count_nvidia_cards() -> int:
    return len(list(Path("/dev").glob("nvidia[0-9]*")))


def add_xla_flag(flag: str) -> None:
    """It comes last, so that a setting such as train.deterministic wins over older flags."""
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flag}"

"""Joining the other processes of a run, and taking this one's share of the host's cards."""

import logging
import os
import re

from gpt1_jax import runtime
from gpt1_jax.config.schema import ClusterConfig


def join_cluster(cluster: ClusterConfig) -> None:
    """Call this before JAX's first operation."""
    if not (cluster.coordinator or _is_one_of_slurms_tasks()):
        return
    import jax

    # Hosts would else share the work of tuning kernels. One that finds the program in its cache
    # never does its share, and the others would wait for it.
    runtime.add_xla_flag("--xla_gpu_shard_autotuning=false")
    jax.distributed.initialize(
        cluster.coordinator,
        cluster.processes,
        cluster.process_id,
        local_device_ids=_own_cards(),
        heartbeat_timeout_seconds=30,
    )
    if not runtime.is_first_host():
        logging.getLogger("gpt1_jax").setLevel(logging.ERROR)


def _is_one_of_slurms_tasks() -> bool:
    """A command that is typed into the shell of `srun --pty` sees Slurm's count, but runs alone."""
    import psutil

    is_typed = "SLURM_PTY_PORT" in os.environ and psutil.Process().terminal()
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not is_typed


def _own_cards() -> list[int] | None:
    """Under Slurm, JAX by itself gives each process one card, however many the node has."""
    if "SLURM_LOCALID" not in os.environ or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    cards = list(range(len(visible.split(",")) if visible else runtime.count_nvidia_cards()))
    each = len(cards) // _tasks_on_this_node()
    # Where Slurm binds cards to tasks, a task sees only its own.
    if each in (0, len(cards)) or "SLURM_GPUS_PER_TASK" in os.environ:
        return cards or None
    return cards[each * int(os.environ["SLURM_LOCALID"]) :][:each]


def _tasks_on_this_node() -> int:
    """Slurm writes "2(x3),1" for three nodes with two tasks each and a fourth with one."""
    if not _is_one_of_slurms_tasks():
        return 1
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
    by_node = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
    return by_node[int(os.environ["SLURM_NODEID"])]

"""Train state to checkpoints in the background, and back."""

import errno
import logging
import os
import re
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from gpt1_jax.config.wording import listed
from gpt1_jax.errors import RunError, require
from gpt1_jax.runtime import is_first_host
from gpt1_jax.storage import charts
from gpt1_jax.storage.checkpoints import Arrays, DamagedCheckpoint, weights_in
from gpt1_jax.storage.run_folder import RunFolder, StepLog, best_or_latest, best_validation
from gpt1_jax.training.loss_scale import LossScale
from gpt1_jax.training.parallel import Devices, largest_on_any_host, wait_for_all_hosts
from gpt1_jax.training.step import TrainState

log = logging.getLogger(__name__)

SECONDS_BETWEEN_PLOTS = 60


def restored(checkpoint: Arrays, outline: TrainState, devices: Devices) -> TrainState:
    """The state on its devices. `outline` has its tree and shapes, and must match `checkpoint`."""
    expected = named_leaves(jax.eval_shape(_as_plain_arrays, outline))
    # A run may resume in another precision, and so gain or lose its loss scale.
    for field, first in LossScale.first()._asdict().items():
        value = checkpoint.pop(name := f"loss_scale.{field}", np.asarray(first))
        checkpoint |= {name: value} if outline.loss_scale else {}
    unlike = [
        name
        for name in sorted({*expected, *checkpoint}, reverse=True)
        if name not in expected.keys() & checkpoint.keys()
        or expected[name].shape != checkpoint[name].shape
    ]
    require(
        not unlike,
        f"The checkpoint is of another network or optimizer: they differ in {listed(unlike)}. "
        "Choose another --out, or add --fresh to move that run aside.",
    )
    placed = [devices.place_state(checkpoint.pop(name)) for name in expected]
    return jax.tree.map(
        lambda array, like: jax.random.wrap_key_data(array) if _is_key(like) else array,
        jax.tree.unflatten(jax.tree.structure(outline), placed),
        outline,
    )


def _as_plain_arrays(state: TrainState) -> TrainState:
    """An optimizer's state may hold a random key, which is stored as its bits."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, state)


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def named_leaves(state: TrainState) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def newest_checkpoint(folder: RunFolder) -> Arrays | None:
    """The newest checkpoint that is whole. The first host finds it, and sets damaged ones aside."""
    arrays = None
    for step in reversed(folder.checkpoints.steps() if is_first_host() else []):
        try:
            arrays = folder.checkpoints.read(step)
            break
        except DamagedCheckpoint as error:
            aside = folder.checkpoints.set_aside(step)
            log.warning(
                "%s\nSet it aside as %s, to go on from the one before, if there is one.",
                error,
                aside.name,
            )
    [step] = largest_on_any_host(int(arrays["step"]) if arrays else 0)
    return arrays or (folder.checkpoints.read(step) if step else None)


class Saver:
    """One save at a time. Every host takes part, as state may be sharded, and the first writes."""

    def __init__(
        self, folder: RunFolder, devices: Devices, records: list[StepLog], published: StepLog | None
    ) -> None:
        """`records` is the run's growing log.

        `published` is the entry that its weights file is from.
        """
        self.folder, self.devices, self.records = folder, devices, records
        self.published = published
        self.saved_records, self.plotted_records = len(records), 0
        self.saved_at = self.plotted_at = time.monotonic()
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future | None = None

    def save(self, state: TrainState, is_last: bool = False) -> None:
        self.wait()
        leaves = named_leaves(_as_plain_arrays(state))
        arrays = {name: self.devices.fetch(leaf) for name, leaf in leaves.items()}
        if is_first_host():
            self._pending = self._thread.submit(self._write, arrays, list(self.records), is_last)
            if is_last:  # while the checkpoint is being written
                self._plot(self.records)
        self.saved_at = time.monotonic()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def raise_if_failed(self) -> None:
        if self._pending and self._pending.done():
            self.wait()

    def finish(self) -> StepLog:
        """Returns the metrics of the weights that will load."""
        self.wait()
        if is_first_host():
            if not self.published:
                self.folder.publish(*self.folder.best_checkpoint())
            if len(self.records) != self.plotted_records:
                self._plot(self.records)
        wait_for_all_hosts()  # no host returns before the weights are there
        return self.folder.published() or {}

    def _write(self, arrays: Arrays, records: list[StepLog], is_last: bool) -> None:
        step, checkpoints = int(arrays["step"]), self.folder.checkpoints
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise diverged("A weight", step)
        try:
            self.folder.sync_records()
            if self.published and best_or_latest([self.published, records[-1]]) is records[-1]:
                self.folder.publish(records[-1], weights_in(arrays))  # the run was extended
                self.published = records[-1]
            checkpoints.write(step, arrays)
            if is_last and not self.published and best_or_latest(records) is records[-1]:
                self.folder.publish(records[-1], weights_in(arrays))  # it need not be read back
                self.published = records[-1]
        except Exception as error:  # TensorStore reports a full disk as a ValueError
            reason = re.search(r"os_error_code='(\d+)'", str(error))
            number = int(reason[1]) if reason else getattr(error, "errno", None)
            cause = os.strerror(number) if number else f"{error!s:.200}"
            mend = "Free some disk space" if number in (errno.ENOSPC, errno.EFBIG) else "Mend that"
            raise RunError(
                f"Could not save step {step:,} in {self.folder.path}: {cause}. Earlier "
                f"checkpoints are intact. {mend}, and the same command resumes."
            ) from error
        kept = set(checkpoints.steps())
        best = best_validation([record for record in records if record["step"] in kept])
        checkpoints.prune(best["step"] if best else None)
        charts.add_events(records[self.saved_records :], self.folder.path / "tensorboard")
        self.saved_records = len(records)
        if not is_last and time.monotonic() - self.plotted_at > SECONDS_BETWEEN_PLOTS:
            self._plot(records)

    def _plot(self, records: list[StepLog]) -> None:
        charts.plot_loss(records, self.folder.path / "loss.png")
        self.plotted_at, self.plotted_records = time.monotonic(), len(records)


def diverged(what: str, step: int) -> RunError:
    return RunError(
        f"{what} is not finite at step {step:,}, and no checkpoint holds that state. Try a lower "
        "optim.lr, a longer optim.warmup, optim.clip 1 or train.precision float32, or the like "
        "in your own optimizer."
    )

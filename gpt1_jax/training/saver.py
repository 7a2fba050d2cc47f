"""Train state to checkpoints in the background, and back."""

import logging
import os
import re
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from gpt1_jax.errors import RunError
from gpt1_jax.runtime import is_first_host
from gpt1_jax.storage import charts
from gpt1_jax.storage.checkpoints import Arrays, DamagedCheckpoint, weights_in
from gpt1_jax.storage.run_folder import Record, RunFolder, best_or_latest, best_validation
from gpt1_jax.training.parallel import Devices, largest_on_any_host, wait_for_all_hosts
from gpt1_jax.training.step import TrainState

log = logging.getLogger(__name__)

SECONDS_BETWEEN_PLOTS = 60


def named_leaves(state: TrainState) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def newest_checkpoint(folder: RunFolder) -> Arrays | None:
    """The newest whole one. The first host finds it, and sets damaged ones aside."""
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
        self, folder: RunFolder, devices: Devices, records: list[Record], published: Record | None
    ) -> None:
        """`records` is the run's growing list of metrics, and `published` the weights file's."""
        self.folder, self.devices, self.records = folder, devices, records
        self.published = published
        self.saved_records = len(records)
        self.saved_at = self.plotted_at = time.monotonic()
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future | None = None

    def save(self, state: TrainState) -> None:
        self.wait()
        arrays = {name: self.devices.fetch(leaf) for name, leaf in named_leaves(state).items()}
        if is_first_host():
            self._pending = self._thread.submit(self._write, arrays, list(self.records))
        self.saved_at = time.monotonic()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def raise_if_failed(self) -> None:
        if self._pending and self._pending.done():
            self.wait()

    def finish(self) -> Record:
        """Returns the metrics of the weights that will load."""
        self.wait()
        if is_first_host():
            if not self.published:
                self.folder.publish(*self.folder.best_checkpoint())
            if self.records:
                charts.plot_loss(self.records, self.folder.path / "loss.png")
        wait_for_all_hosts()  # no host returns before the weights are there
        return self.folder.published() or {}

    def _write(self, arrays: Arrays, records: list[Record]) -> None:
        step, checkpoints = int(arrays["step"]), self.folder.checkpoints
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise diverged("A weight", step)
        try:
            self.folder.sync_records()
            if self.published and best_or_latest([self.published, records[-1]]) is records[-1]:
                self.folder.publish(records[-1], weights_in(arrays))  # the run was extended
                self.published = records[-1]
            checkpoints.write(step, arrays)
        except Exception as error:  # TensorStore reports a full disk as a ValueError
            reason = re.search(r"os_error_code='(\d+)'", str(error))
            cause = os.strerror(int(reason[1])) if reason else f"{error!s:.200}"
            raise RunError(
                f"Could not save step {step:,} in {self.folder.path}: {cause}.\nEarlier "
                "checkpoints are intact. Free some disk space, and the same command resumes."
            ) from error
        kept = set(checkpoints.steps())
        best = best_validation([record for record in records if record["step"] in kept])
        checkpoints.prune(best["step"] if best else None)
        charts.add_events(records[self.saved_records :], self.folder.path / "tensorboard")
        self.saved_records = len(records)
        if time.monotonic() - self.plotted_at > SECONDS_BETWEEN_PLOTS:
            charts.plot_loss(records, self.folder.path / "loss.png")
            self.plotted_at = time.monotonic()


def diverged(what: str, step: int) -> RunError:
    return RunError(
        f"{what} is not finite at step {step:,}, and no checkpoint holds that state. Try a lower "
        "optim.lr, a longer optim.warmup, optim.clip 1 or train.precision float32."
    )

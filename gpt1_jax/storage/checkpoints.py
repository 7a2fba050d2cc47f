"""Orbax checkpoints of whole NumPy arrays, so that any device layout can resume from any other."""

import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt1_jax.errors import UserError
from gpt1_jax.weights import Weights

Arrays = dict[str, NDArray]  # a train state, by dotted path


class DamagedCheckpoint(UserError):
    pass


@dataclass(frozen=True)
class Checkpoints:
    folder: Path

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdigit())

    def write(self, step: int, arrays: Arrays) -> None:
        """Orbax writes under a temporary name, and renames the folder when it is whole."""
        checksums = {name: checksum(array) for name, array in arrays.items()}
        _checkpointer().save(self.folder / str(step), arrays, custom_metadata=checksums)

    def read(self, step: int, prefix: str = "") -> Arrays:
        """The arrays whose names start with `prefix`."""
        import orbax.checkpoint as ocp

        path, checkpointer = self.folder / str(step), _checkpointer()
        try:
            checksums = checkpointer.metadata(path).custom_metadata
            names = [name for name in checksums if name.startswith(prefix)]
            how = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in names}
            wanted = ocp.args.PyTreeRestore(dict.fromkeys(names, 0), how, partial_restore=True)
            arrays = checkpointer.restore(path, args=wanted)
            if any(checksum(arrays[name]) != checksums[name] for name in names):
                raise ValueError("its content does not match its checksums")
        except (MemoryError, PermissionError):
            raise
        except Exception as error:  # Orbax and TensorStore raise many kinds
            raise DamagedCheckpoint(f"The checkpoint {path} is damaged: {error!s:.150}") from error
        return arrays

    def read_weights(self, step: int) -> Weights:
        arrays = self.read(step, "params.")
        return {name.removeprefix("params."): array for name, array in arrays.items()}

    def set_aside(self, step: int) -> Path:
        earlier = len(list(self.folder.glob(f"{step}.damaged*")))
        return (self.folder / str(step)).rename(self.folder / f"{step}.damaged{earlier or ''}")

    def prune(self, best: int | None) -> None:
        """Keep the best and the two newest, and clear what interrupted saves left."""
        for step in self.steps()[:-2]:
            if step != best:  # renamed first, so that no half-deleted checkpoint is ever seen
                (self.folder / str(step)).rename(self.folder / f"{step}.old-tmp")
        for leftover in self.folder.glob("*-tmp*"):
            shutil.rmtree(leftover)


def checksum(array: NDArray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).data)


def _checkpointer() -> Any:
    import jax
    import orbax.checkpoint as ocp

    # Each process acts alone: the first writes, and all read.
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)

"""Orbax checkpoints of whole NumPy arrays, so that any device layout can resume from any other."""

import json
import logging
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt1_jax.config.parameters import Weights
from gpt1_jax.errors import UserError
from gpt1_jax.storage.atomic import remove, replacing

MANIFEST = "manifest.json"

Arrays = dict[str, NDArray]  # a train state, by dotted path


class DamagedCheckpoint(UserError):
    pass


@dataclass(frozen=True)
class Checkpoints:
    folder: Path

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdigit())

    def write(self, step: int, arrays: Arrays) -> None:
        self._clear_leftovers()  # of a save that was killed
        with replacing(self.folder / str(step)) as partial:
            _checkpointer().save(partial, arrays)
            files = [file for file in partial.rglob("*") if file.is_file()]
            checksums = {file.relative_to(partial).as_posix(): _checksum(file) for file in files}
            manifest = json.dumps({"arrays": [*arrays], "crc32": checksums})
            (partial / MANIFEST).write_text(manifest, encoding="utf-8")

    def read(self, step: int, prefix: str = "") -> Arrays:
        """The arrays whose names start with `prefix`."""
        import orbax.checkpoint as ocp

        path = self.folder / str(step)
        try:
            manifest = json.loads((path / MANIFEST).read_bytes())
            for name, checksum in manifest["crc32"].items():
                if _checksum(path / name) != checksum:
                    raise ValueError("a file has changed since it was written")
            if (path / "ocdbt.process_0").exists() and not (path / "manifest.ocdbt").exists():
                raise ValueError("it has no index of its arrays")
            names = [name for name in manifest["arrays"] if name.startswith(prefix)]
            as_numpy = dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
            wanted = ocp.args.PyTreeRestore(dict.fromkeys(names, 0), as_numpy, partial_restore=True)
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpoint(f"The checkpoint {path} is damaged: {error}.") from error
        try:
            arrays = _checkpointer().restore(path, args=wanted)
        except Exception:
            if path.exists():
                raise
        if not path.exists():  # Orbax may have failed, or have filled in what it did not find
            raise DamagedCheckpoint(f"The checkpoint {path} was removed as it was being read.")
        return arrays

    def read_weights(self, step: int) -> Weights:
        return weights_in(self.read(step, "params."))

    def set_aside(self, step: int) -> Path:
        earlier = len(list(self.folder.glob(f"{step}.damaged*")))
        return (self.folder / str(step)).rename(self.folder / f"{step}.damaged{earlier or ''}")

    def prune(self, best: int | None) -> None:
        """Keep the best and the two newest."""
        for step in self.steps()[:-2]:
            if step != best:  # renamed first, so that no half-deleted checkpoint is ever seen
                with suppress(PermissionError):  # on Windows, while another process reads it
                    (self.folder / str(step)).rename(self.folder / f".{step}.old")
        self._clear_leftovers()

    def _clear_leftovers(self) -> None:
        for leftover in self.folder.glob(".[0-9]*"):
            remove(leftover)


def weights_in(state: Arrays) -> Weights:
    return {n.removeprefix("params."): x for n, x in state.items() if n.startswith("params.")}


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _unless_about_merging(record: logging.LogRecord) -> bool:
    return "Skipping merge of OCDBT" not in str(record.msg)


def _checkpointer() -> Any:
    import jax
    import orbax.checkpoint as ocp

    # Each process acts alone: the first writes, and all read.
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    # Orbax finds the parts of an OCDBT store by globbing its path, and loses them if that has
    # brackets. Without one it still reads them, but warns that it found no parts.
    logging.getLogger("absl").addFilter(_unless_about_merging)
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=False, use_compression=False, multiprocessing_options=alone
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)

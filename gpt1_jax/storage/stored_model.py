"""A model as files hold it, for either framework."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16, which some files use)
import numpy as np
import safetensors.numpy

from gpt1_jax.config import ModelConfig, Task
from gpt1_jax.config.parameters import Weights
from gpt1_jax.data.tokenizer import Tokenizer
from gpt1_jax.errors import UserError, require
from gpt1_jax.storage.atomic import replacing

WEIGHTS_FILE = "model.safetensors"


@dataclass(frozen=True)
class StoredModel:
    config: ModelConfig
    weights: Weights
    tokenizer: Tokenizer
    lines: bool = False  # trained on one example a line, each between separators
    task: Task | None = None
    positions: int | None = None  # how many of them training has reached; None is all
    network: str | None = None  # the name of the user's class that it was trained as

    @property
    def usable_context(self) -> int:
        return self.positions or self.config.context

    def require_network(self, network: type | None, origin: object) -> None:
        """A file never gets code imported, so the user has to supply the class that it names."""
        classes = network.__mro__ if network else ()
        names = [each.__name__ for each in classes if not each.__module__.startswith("gpt1_jax.")]
        require(
            self.network is None or self.network in names,
            f"{origin} was trained as the network {self.network}. Open it with that class: "
            f"--network FILE.py:{self.network}, or gpt1_jax.load({str(origin)!r}, "
            f"network={self.network}).",
        )


@dataclass(frozen=True)
class Unread:
    """A weight that stays in its file until NumPy asks for it."""

    file: Any
    name: str
    is_transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.file.get_slice(self.name).get_shape()[:: -1 if self.is_transposed else 1])

    @property
    def T(self) -> "Unread":
        return replace(self, is_transposed=not self.is_transposed)

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        weight = self.file.get_tensor(self.name).astype(np.float32, copy=False)
        return weight.T if self.is_transposed else weight


def read_weights(path: Path, lazily: bool = False) -> Weights:
    """Read `lazily`, a model can be rounded piece by piece, and is never held whole in float32."""
    try:
        # Mapping the file, which is the default, would count it twice in the memory used.
        file = safetensors.safe_open(path, "numpy", backend="pread")
        unread: dict[str, Any] = {name: Unread(file, name) for name in file.keys()}  # noqa: SIM118
        return unread if lazily else {name: np.asarray(each) for name, each in unread.items()}
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(
            f"{path} is damaged or cut short ({error}). Copy or download it again."
        ) from error


def read_metadata(path: Path) -> dict[str, str]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return file.metadata() or {}
    except (safetensors.SafetensorError, OSError):
        return {}


def write_weights(weights: Weights, path: Path, **metadata: str) -> None:
    contiguous = {name: np.asarray(weight, order="C") for name, weight in weights.items()}
    with replacing(path) as partial:
        try:
            safetensors.numpy.save_file(contiguous, partial, {"format": "pt"} | metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from error

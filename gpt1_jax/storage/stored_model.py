"""A model as files hold it, for either framework."""

from dataclasses import dataclass
from pathlib import Path

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16, which some files use)
import numpy as np
import safetensors.numpy

from gpt1_jax.atomic import replacing
from gpt1_jax.config import ModelConfig, Task
from gpt1_jax.data.tokenizer import Tokenizer
from gpt1_jax.errors import UserError
from gpt1_jax.weights import Weights

WEIGHTS_FILE = "model.safetensors"


@dataclass(frozen=True)
class StoredModel:
    config: ModelConfig
    weights: Weights
    tokenizer: Tokenizer
    lines: bool = False  # trained on one example a line, each between separators
    task: Task | None = None
    positions: int | None = None  # how many of them training has reached; None is all

    @property
    def usable_context(self) -> int:
        return self.positions or self.config.context


def read_weights(path: Path) -> Weights:
    try:
        weights = safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(
            f"{path} is damaged or cut short ({error}). Copy or download it again."
        ) from error
    return {name: weight.astype(np.float32, copy=False) for name, weight in weights.items()}


def read_metadata(path: Path) -> dict[str, str]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return file.metadata() or {}
    except (safetensors.SafetensorError, OSError):
        return {}


def write_weights(weights: Weights, path: Path, **metadata: str) -> None:
    contiguous = {name: np.ascontiguousarray(weight) for name, weight in weights.items()}
    with replacing(path) as partial:
        try:
            safetensors.numpy.save_file(contiguous, partial, {"format": "pt"} | metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from error

"""The settings of a run: their schema, and how they are loaded from YAML and flags."""

from gpt1_jax.config.schema import (
    DROPOUT_KEYS,
    MUON_COEFFICIENTS,
    Config,
    DataConfig,
    ModelConfig,
    OptimConfig,
    Task,
    TaskConfig,
    TrainConfig,
    as_tuple,
    dotted,
    nested,
)

__all__ = [
    "DROPOUT_KEYS",
    "MUON_COEFFICIENTS",
    "Config",
    "DataConfig",
    "ModelConfig",
    "OptimConfig",
    "Task",
    "TaskConfig",
    "TrainConfig",
    "as_tuple",
    "dotted",
    "nested",
]

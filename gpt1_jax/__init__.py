"""GPT-1 in pure-functional JAX. Names are imported when first used, so importing this is free."""

from importlib import import_module
from typing import Any

_NAMES_BY_MODULE = {
    "api": "train finetune estimate init",
    "config": "Config ModelConfig DataConfig Task TaskConfig TrainConfig OptimConfig",
    "config.inference": "Sampling",
    "config.loading": "load_config",
    "data.batch": "Batch",
    "data.tokenizer": "Tokenizer",
    "errors": "UserError RunError",
    "inference.inspection": "Inspection",
    "inference.loading": "load",
    "inference.trained_model": "Model",
    "model.gpt": "GPT Layer Block Attention MLP GELU Linear Embedding LayerNorm Operations",
    "model.modern": "Modern",
    "model.functions": "apply",
    "model.losses": "Objective",
    "training.optimizer": "make_optimizer",
    "training.step": "TrainState init_state train_step",
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__

"""JAX's first weights, drawn in another process, so that no peer's memory counts JAX's."""

from collections.abc import Callable
from functools import partial

from benchmarks.harness import in_own_process
from gpt1_jax.config import ModelConfig
from gpt1_jax.config.parameters import Weights
from gpt1_jax.training.run_setup import RunSetup


def new_weights(config: ModelConfig) -> Weights:
    return in_own_process(partial(_new_weights, config))


def parameter_count(config: ModelConfig) -> int:
    return in_own_process(partial(_parameter_count, config))


def first_weights_of(set_up: Callable[[], RunSetup]) -> Weights:
    return in_own_process(partial(_first_weights, set_up))


def _new_weights(config: ModelConfig) -> Weights:
    from gpt1_jax.model.functions import initial_weights
    from gpt1_jax.model.modern import network_for

    return initial_weights(network_for(config)(config))


def _parameter_count(config: ModelConfig) -> int:
    from gpt1_jax.model.functions import count_parameters
    from gpt1_jax.model.modern import network_for

    return count_parameters(network_for(config)(config))


def _first_weights(set_up: Callable[[], RunSetup]) -> Weights:
    from gpt1_jax.training.first_weights import first_weights

    return first_weights(set_up())

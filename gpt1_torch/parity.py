"""JAX against PyTorch, on the same weights and tokens. `gpt1 parity` and parity_tests call this."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from numpy.typing import NDArray

import gpt1_jax
from gpt1_jax.config import DROPOUT_KEYS, DataConfig, OptimConfig, Task, dotted, nested
from gpt1_jax.config.parameters import Weights
from gpt1_jax.data.corpus.passing import passing_corpus
from gpt1_jax.data.datasets import Windows
from gpt1_jax.errors import require
from gpt1_jax.model.fast.backend import choose_backend
from gpt1_jax.model.functions import check_shapes, initial_weights, parameter_shapes, to_logits
from gpt1_jax.model.modern import network_for
from gpt1_jax.storage.models import read_model
from gpt1_jax.training.pretraining import set_up_pretraining
from gpt1_torch.gpt import GPT
from gpt1_torch.losses import IGNORED, lm_loss
from gpt1_torch.optimizer import Optimizer
from gpt1_torch.train import train_step
from gpt1_torch.weights import from_weights, jax_name, named

log = logging.getLogger(__name__)

# Each error is taken as a share of the largest magnitude in PyTorch's tensor.
TOLERANCE = {"float32": 2e-5, "float64": 1e-9}
STEPS, STEPS_TOLERANCE = 3, 1e-7
ROWS, LONGEST_ROW = 2, 160  # long enough to span two blocks of our fast attention


@dataclass(frozen=True)
class Compared:
    kind: str  # "output", "gradient" or "weights"
    name: str
    error: float
    tolerance: float

    @property
    def agrees(self) -> bool:
        return self.error <= self.tolerance


def compare_model(
    model: str | None,
    config: str | None,
    data: str | None = None,
    network: Any = None,
    reference: Any = None,
) -> list[Compared]:
    """A stored `model`, or a `config` with new weights, in float64 and with dropout off.

    In float32, rounding would be larger than the effect of a slip such as a wrong epsilon.
    """
    tokens: Any = None
    if model:
        stored, optim = read_model(model), OptimConfig()
        stored.require_network(network, model)
        shape, context = stored.config, stored.usable_context
        if data:
            text = DataConfig(data, format="lines" if stored.lines else "text")
            tokens = passing_corpus(data, text, stored.tokenizer).train.tokens
    else:
        settings = gpt1_jax.load_config(config, {"data.path": data or "pydoc"})
        setup = set_up_pretraining(settings)
        shape, optim = setup.config.model, setup.config.optim
        dataset: Any = getattr(setup.train, "examples", setup.train)
        context, tokens = shape.context, dataset.tokens
    if tokens is None:
        log.info("With no --data, the tokens are random.")
        tokens = np.random.default_rng(0).integers(shape.vocab_size, size=ROWS * LONGEST_ROW + 1)
    require(len(tokens) > 1, f"{data} is too short: it has one token.")
    windows = Windows(tokens, min(context, LONGEST_ROW))
    batch = windows.fill([[start] for start in windows.items()[:ROWS]], windows.length)

    shape = replace(shape, **dict.fromkeys(DROPOUT_KEYS, 0.0))  # type: ignore[arg-type]
    backend = replace(choose_backend(shape, jax.devices()[0], "float32"), dtype="float64")
    ours = (network or network_for(shape))(shape, backend)
    if model:
        check_shapes(stored.weights, parameter_shapes(ours), model)
        weights = {name: stored.weights[name] for name in parameter_shapes(ours)}
    else:
        weights = telling_weights(ours)
    with in_float64():
        weights = {name: weight.astype(np.float64) for name, weight in weights.items()}
        theirs = from_weights(shape, weights, network=reference or GPT)
        params = {name: jax.device_put(weights.pop(name)) for name in list(weights)}
        rows = compare(ours, nested(params), theirs, batch)
        return [*rows, _compare_steps(ours, nested(params), theirs, batch, optim)]


def compare(network: Any, params: dict, reference: GPT, batch: Any) -> list[Compared]:
    """Each layer's output in the order of computing, then the logits, loss and gradients."""
    expected: dict[str, Any] = {}

    def keep(name: str, module: Any, inputs: Any, output: Any) -> None:
        expected.setdefault(name, output[0] if isinstance(output, tuple) else output)

    layers = [(jax_name(name), module) for name, module in reference.named_modules() if name]
    hooks = [module.register_forward_hook(partial(keep, name)) for name, module in layers]
    ids, targets = _tensors(batch, reference)
    with torch.no_grad():
        expected["logits"] = reference.logits(reference(ids))
    for hook in hooks:
        hook.remove()
    expected["loss"] = lm_loss(reference, ids, targets)
    expected["loss"].backward()

    @jax.jit
    def run(params: dict) -> tuple[dict, dict]:
        (hidden, _), seen = network.apply({"params": params}, batch.ids, capture_intermediates=True)
        outputs = {
            name.removesuffix(".__call__"): jax.tree.leaves(calls)[0]
            for name, calls in dotted(seen["intermediates"]).items()
        }
        loss, grads = jax.value_and_grad(gpt1_jax.Objective(network))(params, batch)
        return outputs | {"logits": to_logits(network, params, hidden), "loss": loss}, dotted(grads)

    (outputs, grads), tolerance = run(params), TOLERANCE[network.ops.dtype]
    rows = [
        Compared("output", name, relative_error(outputs[name], output), tolerance)
        for name, output in expected.items()
        if name in outputs
    ]
    # A gradient may be zero in theory, as that of the keys' bias is. It is then all rounding, and
    # is measured against a small share of the largest gradient.
    floor = 1e-4 * max(float(abs(gradient).max()) for gradient in grads.values())
    parameters, place = named(reference), {name: index for index, name in enumerate(expected)}
    # Gradients are made from the last layer back, so in that order the first to differ is the slip.
    for name in sorted(
        parameters, key=lambda name: -place.get(name.rpartition(".")[0], len(place))
    ):
        theirs = parameters[name].grad
        theirs = torch.zeros_like(parameters[name]) if theirs is None else theirs
        rows.append(
            Compared("gradient", name, relative_error(grads[name], theirs, floor), tolerance)
        )
    reference.zero_grad()
    return rows


def telling_weights(network: Any, task: Task | None = None) -> Weights:
    """New weights, changed so that they hide no mistake.

    Biases of 0 and gains of 1 would, so they are perturbed. Matrices are scaled to keep a signal's
    size, which takes GELU and softmax well into their curves.
    """
    rng, weights = np.random.default_rng(1), initial_weights(network, 0, task)
    size = network.config.width**-0.5
    return {
        name: w * (size / w.std()) if w.ndim > 1 and w.std() else w + rng.normal(0, 0.1, w.shape)
        for name, w in weights.items()
    }


def relative_error(ours: Any, theirs: Any, floor: float = 0) -> float:
    theirs = theirs.detach().cpu().numpy() if isinstance(theirs, torch.Tensor) else theirs
    ours, theirs = np.squeeze(np.asarray(ours)), np.squeeze(np.asarray(theirs))
    if ours.shape != theirs.shape:
        return sys.float_info.max
    error = float(np.abs(ours - theirs).max()) / (max(float(np.abs(theirs).max()), floor) or 1)
    return error if np.isfinite(error) else sys.float_info.max


def _compare_steps(
    network: Any, params: dict, reference: GPT, batch: Any, config: OptimConfig
) -> Compared:
    """The weight that differs most after a few steps of the optimizer. It uses `params` up."""
    optimizer, objective = gpt1_jax.make_optimizer(config, STEPS), gpt1_jax.Objective(network)
    step = partial(gpt1_jax.train_step, objective=objective, optimizer=optimizer)
    step, state = jax.jit(step, donate_argnums=0), gpt1_jax.init_state(params, optimizer)  # type: ignore
    for _ in range(STEPS):
        state, _ = step(state, batch.map(lambda rows: rows[None]))
    ours, theirs = dotted(jax.device_get(state.params)), Optimizer(reference, config, STEPS)
    del state
    for _ in range(STEPS):
        train_step(reference, theirs, *_tensors(batch, reference))
    error, name = max(
        (relative_error(ours[n], w, config.lr), n) for n, w in named(reference).items()
    )
    return Compared("weights", f"{name}, the worst after {STEPS} steps", error, STEPS_TOLERANCE)


def _tensors(batch: Any, reference: GPT) -> tuple[torch.Tensor, torch.Tensor]:
    targets: NDArray = np.where(batch.weight > 0, batch.target, IGNORED)
    device = next(reference.parameters()).device
    return torch.tensor(batch.ids).long().to(device), torch.tensor(targets).long().to(device)


@contextmanager
def in_float64() -> Iterator[None]:
    before = torch.get_default_dtype(), jax.config.jax_enable_x64  # type: ignore[attr-defined]
    torch.set_default_dtype(torch.float64)
    jax.config.update("jax_enable_x64", True)
    try:
        yield
    finally:
        torch.set_default_dtype(before[0])
        jax.config.update("jax_enable_x64", before[1])

"""Shared weights and batches, and the comparison that every parity test makes."""

import jax
import numpy as np
import torch

import gpt1_torch
from gpt1_jax.config import ModelConfig, dotted, nested
from gpt1_jax.weights import initial_weights
from gpt1_torch.weights import named

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = {"float32": 2e-5, "float64": 1e-9}
SMALL = ModelConfig(layers=2, width=32, heads=4, context=24, vocab_size=53, dropout=0.0)


def shared_weights(config, dtype="float32", task=None):
    """Zero biases and unit gains would hide mistakes, so they are perturbed."""
    rng = np.random.default_rng(1)
    # Matrices that keep a signal's size put GELU and softmax well into their curves.
    matrix_scale = config.width**-0.5 / config.init_std
    return {
        name: (w * matrix_scale if w.ndim == 2 else w + rng.normal(0, 0.1, w.shape)).astype(dtype)
        for name, w in initial_weights(config, 0, task).items()
    }


def both(config, dtype="float32", task=None):
    weights = shared_weights(config, dtype, task)
    return jax.device_put(nested(weights)), gpt1_torch.from_weights(config, weights, task).to(
        DEVICE
    )


def tensor(array):
    return torch.tensor(np.asarray(array), device=DEVICE).long()


def gradients(reference):
    return {name: parameter.grad for name, parameter in named(reference).items()}


def assert_close(ours, theirs, tolerance, what=""):
    """Each tensor is held to `tolerance` times its own largest magnitude."""
    if isinstance(ours, dict):
        ours = dotted(ours)
        assert ours.keys() == theirs.keys()
        for name in ours:
            assert_close(ours[name], theirs[name], tolerance, f"{what} {name}")
        return
    theirs = theirs.detach().cpu().numpy() if isinstance(theirs, torch.Tensor) else theirs
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    assert ours.shape == theirs.shape, what
    error = np.abs(ours - theirs).max() / np.abs(theirs).max()
    assert error <= tolerance, f"{what}: off by {error:.2g} of its largest magnitude"

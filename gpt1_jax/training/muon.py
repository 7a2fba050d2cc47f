"""Muon (Jordan et al. 2024): momentum, with each matrix's update made nearly orthogonal."""

from collections import defaultdict

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from gpt1_jax.config import MUON_COEFFICIENTS


def scale_by_muon(
    momentum: float, steps: int, dtype: str | None = None
) -> optax.GradientTransformation:
    return optax.chain(
        optax.trace(momentum, nesterov=True),
        optax.stateless(lambda updates, _: _orthogonalize_all(updates, steps, dtype)),
    )


def orthogonalize(matrices: Float[Array, "N rows columns"], steps: int, dtype: str | None) -> Array:
    """Push all singular values towards 1, by Newton-Schulz steps on the smaller Gram matrix."""
    rows, columns = matrices.shape[-2:]
    # A gradient is usually dominated by a few directions. This gives all of them the same size.
    x = matrices.mT if rows > columns else matrices
    x = jnp.asarray(x / (jnp.linalg.norm(x, axis=(-2, -1), keepdims=True) + 1e-7), dtype)
    a, b, c = MUON_COEFFICIENTS
    for _ in range(steps):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return (x.mT if rows > columns else x) * max(1, rows / columns) ** 0.5


def _orthogonalize_all(updates: optax.Updates, steps: int, dtype: str | None) -> optax.Updates:
    """Matrices of one shape are stacked and done together, which is faster than one by one."""
    leaves, structure = jax.tree.flatten(updates)
    by_shape = defaultdict(list)
    for index, leaf in enumerate(leaves):
        by_shape[leaf.shape].append(index)
    for indices in by_shape.values():
        stacked = jnp.stack([leaves[index] for index in indices])
        for index, leaf in zip(indices, orthogonalize(stacked, steps, dtype)):
            leaves[index] = leaf.astype(stacked.dtype)
    return jax.tree.unflatten(structure, leaves)

"""Dropout whose mask is a hash of (seed, element index).

A few integer operations an element fuse into the surrounding arithmetic, where jax.random's
threefry would cost as much as the matmuls on a CPU.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32

Seed = UInt32[Array, ""] | int | None  # None turns dropout off


def derive_seed(seed: Array | int, index: Array | int) -> Array:
    """An unrelated seed for each index."""
    return _hash(_hash(jnp.uint32(seed) + np.uint32(0x9E3779B9)) + jnp.uint32(index))


def split_seed(seed: Seed, count: int) -> Sequence[Seed]:
    if seed is None:
        return [None] * count
    # The barrier keeps the chain of hashes out of the loops that draw the masks.
    return jnp.unstack(jax.lax.optimization_barrier(derive_seed(seed, jnp.arange(count))))


def dropout(x: Array, rate: float, seed: Seed) -> Array:
    if seed is None or rate == 0:
        return x
    index = jax.lax.iota(jnp.uint32, math.prod(x.shape)).reshape(x.shape)
    bits = _hash(index * (jnp.uint32(seed) | 1) + jnp.uint32(seed))
    return jnp.where(bits >= np.uint32(rate * 2**32), x * (1 / (1 - rate)), 0)


def _hash(x: Array) -> Array:
    """A 32-bit mixer, with the constants of Chris Wellons's lowbias32."""
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)

"""Dropout, with a mask that is a pure function of a seed and of each element's place.

Drawing a random number for every element with jax.random would cost as much as the matmuls do.
So only each row and each column draws a number, an odd one of 32 bits. An element's random bits
are the product of its row's and its column's, which is known as multiply-shift hashing. That is
one multiplication, which the compiler merges into the arithmetic around it.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32, UInt32

Seed = UInt32[Array, ""] | int | None  # None turns dropout off


def derive_seed(seed: Array | int, index: Array | int) -> Array:
    """A different seed for each index.

    It is scrambled only when a mask is drawn, as a long chain of hashes is slow to compile.
    """
    return jnp.uint32(seed) * np.uint32(0x2C9277B5) + jnp.uint32(index + 1) * np.uint32(0x9E3779B9)


def split_seed(seed: Seed, count: int) -> list[Seed]:
    return [None if seed is None else derive_seed(seed, index) for index in range(count)]


def dropout(x: Array, rate: float, seed: Seed) -> Array:
    return x if seed is None else drop(x, rate, *draw_factors(seed, x.shape))


def draw_factors(seed: Array | int, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The random odd numbers for the rows of an array of `shape`, and for its columns."""
    rows, columns = math.prod(shape[:-1]), shape[-1]
    bits = _hash(derive_seed(_hash(jnp.uint32(seed)), jnp.arange(rows + columns)))
    # Without the barrier, the compiler would repeat the hashing for every element.
    factors = jax.lax.optimization_barrier(bits.view("int32") | 1)
    return factors[columns:].reshape(shape[:-1]), factors[:columns]


def drop(x: Array, rate: float, rows: Int32[Array, "..."], columns: Int32[Array, " N"]) -> Array:
    if rate == 0:
        return x
    # What is kept is scaled up, so that the mean stays what it is without dropout.
    return jnp.where(is_kept(rows[..., None], columns, rate), x * (1 / (1 - rate)), 0)


def is_kept(
    row: Int32[Array, "..."], column: Int32[Array, "..."], rate: float
) -> Bool[Array, "..."]:
    # The product wraps around, and so is spread evenly over all 32-bit numbers.
    return row * column >= int((rate - 0.5) * 2**32)


def _hash(x: Array) -> Array:
    """A 32-bit mixer, with the constants of Chris Wellons's lowbias32."""
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)

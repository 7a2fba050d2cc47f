"""LayerNorm for 16-bit activations, in the fewest passes through a GPU's memory."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier
from jaxtyping import Array, Float

Vectors = Float[Array, "... D"]
Vector = Float[Array, " D"]


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def narrow_layer_norm(x: Vectors, weight: Vector, bias: Vector, eps: float) -> Vectors:
    """Its gradient is written out below, or XLA would store float32 copies of x along the way."""
    mean, scale = _moments(x, eps)
    return ((x - mean) * scale * weight + bias).astype(x.dtype)


def _moments(x: Vectors, eps: float) -> tuple[Array, Array]:
    """The mean, and 1 / the standard deviation, from one pass over x.

    This formula loses digits when the mean is large, but none that x had to begin with.
    """
    wide = x.astype(jnp.float32)
    mean = wide.mean(-1, keepdims=True)
    variance = jnp.square(wide).mean(-1, keepdims=True) - jnp.square(mean)
    return mean, jax.lax.rsqrt(jnp.maximum(variance, 0) + eps)


def _forward(x: Vectors, weight: Vector, bias: Vector, eps: float) -> tuple[Vectors, tuple]:
    x, mean, scale = optimization_barrier((x, *_moments(x, eps)))
    return ((x - mean) * scale * weight + bias).astype(x.dtype), (x, weight, mean, scale)


def _backward(eps: float, saved: tuple, d_out: Vectors) -> tuple[Vectors, Vector, Vector]:
    """x's gradient sums along rows, and the others down columns. Barriers keep the two apart."""
    x, weight, mean, scale, d_out = optimization_barrier((*saved, d_out))
    unit, d_unit = (x - mean) * scale, d_out * weight
    along = partial(jnp.mean, axis=-1, keepdims=True)
    d_x = (scale * (d_unit - along(d_unit) - unit * along(d_unit * unit))).astype(x.dtype)

    x, mean, scale, d_out, d_x = optimization_barrier((x, mean, scale, d_out, d_x))
    down = partial(jnp.sum, axis=range(x.ndim - 1), dtype=weight.dtype)
    return d_x, down(d_out * ((x - mean) * scale)), down(d_out)


narrow_layer_norm.defvjp(_forward, _backward)

"""x @ weight.T, arranged for the shapes and types at hand."""

from functools import partial
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int8

# Up to this many rows, XLA's CPU kernels are faster with the weight as their left operand,
# which they read in place instead of repacking it.
FEW_ROWS = 32
HAS_FAST_TRANSPOSED_DOT = jax.__version_info__ >= (0, 12)


@flax.struct.dataclass
class Int8Matrix:
    """A matrix in a quarter of the memory. It stands for `values * scale[:, None]`."""

    values: Int8[Array, "out in"]
    scale: Float[Array, " out"]

    def __getitem__(self, rows: ArrayLike) -> Array:
        return self.values[rows] * self.scale[rows][..., None]


def project(
    x: Float[Array, "N in"], weight: Array | Int8Matrix, rounded: bool = False
) -> Float[Array, "N out"]:
    """With `rounded`, the operands are bfloat16, while the sums and the result stay float32."""
    if isinstance(weight, Int8Matrix):
        return _int8_dot(x, weight.values) * weight.scale
    if not rounded:
        return _dot(x, weight.astype(x.dtype), x.dtype)
    if len(x) == 1 and weight.dtype == jnp.bfloat16:
        # XLA has no fast kernel for a single row of bfloat16. A second row costs nothing, so it
        # carries what rounding the first one lost.
        coarse = x.astype(jnp.bfloat16)
        both = jnp.concatenate([coarse, x - coarse])
        return _rounded_project(both, weight).sum(0, keepdims=True)
    return _rounded_project(x, weight)


def product(spec: str, a: Array, b: Array, rounded: bool, dtype: jnp.dtype | None = None) -> Array:
    """An einsum of two matrices, as `dtype` if one is given. `rounded` is as for `project`."""
    if rounded:
        a, b, dtype = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), jnp.dtype("float32")
        if spec[0] == spec[3] and not HAS_FAST_TRANSPOSED_DOT:
            # The barrier makes XLA copy the transpose, where it would else fall back to float32.
            a = jax.lax.optimization_barrier(a.T.ravel()).reshape(a.shape[::-1])
            spec = spec[1::-1] + spec[2:]
    return jnp.einsum(spec, a, b, preferred_element_type=dtype)


def quantize(x: Any) -> Int8Matrix:
    """Each row gets its own scale, so that its largest entry becomes 127. NumPy will do too."""
    scale = abs(x).max(-1).clip(1e-30) / 127
    return Int8Matrix((x / scale[:, None]).round().astype("int8"), scale)


@jax.custom_vjp
def _rounded_project(x: Array, weight: Array) -> Array:
    """JAX's own gradient would multiply in float32, as that is the type of the result."""
    return product("NI,OI->NO", x, weight, True)


def _forward(x: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
    return _rounded_project(x, weight), (x.astype(jnp.bfloat16), weight.astype(jnp.bfloat16))


def _backward(saved: tuple[Array, Array], d_out: Array) -> tuple[Array, Array]:
    x, weight = saved
    return product("NO,OI->NI", d_out, weight, True), product("NO,NI->OI", d_out, x, True)


_rounded_project.defvjp(_forward, _backward)


def _dot(x: Array, weight: Array, dtype: jnp.dtype) -> Array:
    dot = partial(jnp.inner, preferred_element_type=dtype)

    def weight_first(x: Array, weight: Array) -> Array:
        if len(x) == 1 and len(weight) % 2 == 0:
            # The processor reads a weight from memory a little faster as two halves at once.
            halves = weight.reshape(2, -1, weight.shape[1])
            twice = jax.lax.optimization_barrier(jnp.concatenate([x, x]))
            y = jnp.einsum("hoi,hi->ho", halves, twice, preferred_element_type=dtype)
            return y.reshape(1, -1)
        # Without the barrier, XLA would swap the operands back.
        return jax.lax.optimization_barrier(dot(weight, x)).T

    if len(x) > FEW_ROWS:
        return dot(x, weight)
    return jax.lax.platform_dependent(x, weight, cpu=weight_first, default=dot)


def _int8_dot(x: Array, weight: Array) -> Array:
    # A few activations are far larger than the rest, so rounding a row to int8 loses too much.
    # Each row therefore goes in twice: once rounded, and once as what the rounding lost. That
    # costs little, since the time goes into reading the weight, which happens only once.
    coarse = quantize(x)
    fine = quantize(x - coarse.values * coarse.scale[:, None])
    y = _dot(jnp.concatenate([coarse.values, fine.values]), weight, jnp.dtype("int32"))
    return y[: len(x)] * coarse.scale[:, None] + y[len(x) :] * fine.scale[:, None]

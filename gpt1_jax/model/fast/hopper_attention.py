"""Flash attention with dropout and packed rows, as Pallas kernels for Hopper GPUs (H100, H200).

It computes what `Operations.attend` does, dropout mask included, without ever storing
the weights. One program takes one head of a block of 64 tokens, and sweeps over the blocks that
these see (as queries) or are seen by (as keys). No two programs write to one place, so results
repeat bit for bit.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, ArrayLike, Float, Int, Int32

from gpt1_jax.model.dropout import is_kept

BLOCK = 64  # the rows of one tensor-core instruction
STAGES = 2  # blocks in shared memory at once: one is used while the next arrives
TILE = BLOCK, BLOCK
Q, K, V = range(3)
QUERY_FACTOR, KEY_FACTOR, EXAMPLE, BRANCH = range(4)  # a token's tags
NORMALISER, MEAN_GRADIENT = range(2)  # a query's statistics

Ref = Any  # an array in the GPU's global or shared memory


class Options(NamedTuple):
    heads: int
    rate: float
    packed: bool


def flash_attention(
    qkv: Float[Array, "B T 3 H K"],
    query_factors: Int32[Array, "B H T"],
    key_factors: Int32[Array, " T"],
    example: Int[ArrayLike, "B T"] | None,
    branch: Int[ArrayLike, "B T"] | None,
    rate: float,
    mesh: Mesh | None,
) -> Float[Array, "B T H K"]:
    """The factors are `dropout.draw_factors`', and `example` and `branch` are `Visibility`'s."""
    batch, length, _, heads, _ = qkv.shape
    owners = [0 if ids is None else jnp.int32(ids)[:, None] for ids in (example, branch)]
    tags = jnp.stack(jnp.broadcast_arrays(query_factors, key_factors, *owners), axis=2)
    options = Options(heads, rate, packed=example is not None or branch is not None)
    attention: Callable = partial(_attention, options=options)
    if mesh and mesh.size > 1:
        rows = PartitionSpec(*mesh.axis_names)
        attention = jax.shard_map(
            attention, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False
        )
    spare = (0, -length % BLOCK)  # later places, which no real token sees
    out = attention(
        jnp.pad(qkv.reshape(batch, length, -1), [(0, 0), spare, (0, 0)]),
        jnp.pad(tags, [(0, 0), (0, 0), (0, 0), spare]),
    )
    return out[:, :length].reshape(batch, length, heads, -1)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _attention(
    qkv: Float[Array, "B T 3*D"], tags: Int32[Array, "B H 4 T"], options: Options
) -> Float[Array, "B T D"]:
    return _forward(qkv, tags, options)[0]


@partial(jax.jit, static_argnums=2)  # so that all layers share one lowering
def _forward(qkv: Array, tags: Array, options: Options) -> tuple[Array, tuple]:
    batch, length, width = qkv.shape
    out = jax.ShapeDtypeStruct((batch, length, width // 3), qkv.dtype)
    normalisers = jax.ShapeDtypeStruct((batch, options.heads, length), jnp.float32)
    out, normalisers = _launch(_forward_kernel, options, (out, normalisers), qkv, tags)
    return out, (qkv, tags, out, normalisers)


@partial(jax.jit, static_argnums=0)
def _backward(options: Options, saved: tuple, d_out: Array) -> tuple[Array, None]:
    qkv, tags, out, normalisers = saved
    products = (out.astype(jnp.float32) * d_out).reshape(*out.shape[:2], options.heads, -1)
    means = jax.lax.optimization_barrier(products.sum(-1))  # fused with the stack, it is 6x slower
    statistics = jnp.stack([normalisers, means.mT * (1 - options.rate)], axis=2)
    d_qkv = jax.ShapeDtypeStruct(qkv.shape, qkv.dtype)
    return _launch(_backward_kernel, options, d_qkv, qkv, tags, statistics, d_out), None


_attention.defvjp(_forward, _backward)


def _launch(kernel: Callable, options: Options, outputs: Any, qkv: Array, *others: Array) -> Any:
    batch, length, width = qkv.shape

    def run(*refs: Ref) -> None:
        row, head, block = map(jax.lax.axis_index, ("row", "head", "block"))
        head_size = width // 3 // options.heads
        kernel(Program(options, head_size, length // BLOCK, row, head, block), *refs)

    return plgpu.kernel(
        run,
        out_type=outputs,
        grid=(batch, options.heads, length // BLOCK),
        grid_names=("row", "head", "block"),
        kernel_name=f"attention{kernel.__name__}",
        compiler_params=plgpu.CompilerParams(
            approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Warpgroup
        ),
    )(qkv, *others)


class Program(NamedTuple):
    """Which share of the work this is, and where its blocks lie in global memory."""

    options: Options
    head_size: int
    blocks: int
    row: Array
    head: Array
    block: Array

    def vectors(self, ref: Ref, block: Array, part: int = 0) -> Ref:
        first = (part * self.options.heads + self.head) * self.head_size
        return ref.at[self.row, pl.ds(block * BLOCK, BLOCK), pl.ds(first, self.head_size)]

    def scalars(self, ref: Ref, block: Array) -> Ref:
        return ref.at[self.row, self.head, ..., pl.ds(block * BLOCK, BLOCK)]

    @property
    def score_scale(self) -> float:
        return math.log2(math.e) / math.sqrt(self.head_size)  # the hardware has exp2, not exp


def _forward_kernel(program: Program, qkv: Ref, tags: Ref, out: Ref, normalisers: Ref) -> None:
    """Softmax in one pass: what has been summed is rescaled whenever a higher score turns up."""
    options = program.options

    def add_block(own: list[Ref], other: list[Ref], is_diagonal: bool, so_far: Any) -> Any:
        (q, query_tags), (k, v, key_tags) = own, other
        [scores] = _products((q, k))
        scores = _hide(scores, query_tags, key_tags, 0, is_diagonal, options)
        highest = scores.max(axis=1) * program.score_scale
        if so_far:
            highest = jnp.maximum(highest, so_far[0])
        weights = jnp.exp2(scores * program.score_scale - _spread(highest, 0))
        total = weights.sum(axis=1)
        [weights] = _drop([weights], query_tags, key_tags, 0, options)
        mixed = _product(weights.astype(v.dtype), v)
        if so_far:
            shrink = jnp.exp2(so_far[0] - highest)
            total += so_far[1] * shrink
            mixed += so_far[2] * _spread(shrink, 0, mixed.shape)
        return highest, total, mixed

    block = program.block
    highest, total, mixed = _sweep(
        add_block,
        [program.vectors(qkv, block, Q), program.scalars(tags, block)],
        lambda step: [
            program.vectors(qkv, block - step, K),
            program.vectors(qkv, block - step, V),
            program.scalars(tags, block - step),
        ],
        steps=block + 1,
    )
    _store(
        (
            mixed * _spread(1 / (total * (1 - options.rate)), 0, mixed.shape),
            program.vectors(out, block),
        ),
        (highest + jnp.log(total) * math.log2(math.e), program.scalars(normalisers, block)),
    )


def _backward_kernel(
    program: Program, qkv: Ref, tags: Ref, statistics: Ref, d_out: Ref, d_qkv: Ref
) -> None:
    """The block as keys, then as queries. Together the two sweeps are as long for every block."""
    options, block, dtype = program.options, program.block, qkv.dtype

    def queries(block: Array) -> list[Ref]:
        vectors = program.vectors(qkv, block, Q), program.vectors(d_out, block)
        return [*vectors, program.scalars(tags, block), program.scalars(statistics, block)]

    def keys(block: Array) -> list[Ref]:
        vectors = program.vectors(qkv, block, K), program.vectors(qkv, block, V)
        return [*vectors, program.scalars(tags, block)]

    def recompute(queries: list[Ref], keys: list[Ref], axis: int, is_diagonal: bool) -> Any:
        """The dropped weights and the scores' gradient, with the queries along `axis`."""
        (q, d_mixed, query_tags, statistics), (k, v, key_tags) = queries, keys
        pairs = [(q, k), (d_mixed, v)] if axis == 0 else [(k, q), (v, d_mixed)]
        scores, d_weights = _products(*pairs)
        scores = _hide(scores, query_tags, key_tags, axis, is_diagonal, options)
        weights = jnp.exp2(scores * program.score_scale - _load(statistics, NORMALISER, axis))
        kept, d_weights = _drop([weights, d_weights], query_tags, key_tags, axis, options)
        d_scores = weights * (d_weights - _load(statistics, MEAN_GRADIENT, axis))
        return kept.astype(dtype), d_scores.astype(dtype)

    def as_keys(d_k: Ref, d_v: Ref) -> tuple[Array, Array]:
        def add_block(own: list[Ref], other: list[Ref], is_diagonal: bool, _: None) -> None:
            weights, d_scores = recompute(other, own, 1, is_diagonal)
            plgpu.wgmma(d_v, weights, other[1])
            plgpu.wgmma(d_k, d_scores, other[0])
            plgpu.wgmma_wait(0)

        _sweep(add_block, keys(block), lambda step: queries(block + step), program.blocks - block)
        return d_k[...], d_v[...]

    def as_queries(d_q: Ref) -> Array:
        def add_block(own: list[Ref], other: list[Ref], is_diagonal: bool, _: None) -> None:
            plgpu.wgmma(d_q, recompute(own, other, 0, is_diagonal)[1], other[0])
            plgpu.wgmma_wait(0)

        _sweep(add_block, queries(block), lambda step: keys(block - step), block + 1)
        return d_q[...]

    accumulator = plgpu.ACC((BLOCK, program.head_size), jnp.float32)
    v_scale = 1 / (1 - options.rate)
    qk_scale = v_scale / math.sqrt(program.head_size)
    d_k, d_v = pl.run_scoped(as_keys, accumulator, accumulator)
    _store(
        (d_k * qk_scale, program.vectors(d_qkv, block, K)),
        (d_v * v_scale, program.vectors(d_qkv, block, V)),
    )
    _store((pl.run_scoped(as_queries, accumulator) * qk_scale, program.vectors(d_qkv, block, Q)))


def _sweep(
    add_block: Callable, own: list[Ref], others: Callable[[Any], list[Ref]], steps: Array
) -> Any:
    """Folds `add_block` over `others(step)`, copying them to shared memory ahead of their turn.

    Step 0 is the block itself. It comes first, as there every token sees at least itself.
    """

    def run(own_copy: list[Ref], ring: list[Ref], own_arrived: Ref, arrived: Ref) -> Any:
        def fetch(step: Any) -> None:
            @pl.when(step < steps)
            def _() -> None:
                for source, slots in zip(others(step), ring):
                    slot = jax.lax.rem(step, STAGES)
                    plgpu.copy_gmem_to_smem(source, slots.at[slot], arrived.at[slot])

        def advance(step: Any, so_far: Any, is_diagonal: bool = False) -> Any:
            slot = jax.lax.rem(step, STAGES)
            plgpu.barrier_wait(arrived.at[slot])
            so_far = add_block(own_copy, [slots.at[slot] for slots in ring], is_diagonal, so_far)
            fetch(step + STAGES)
            return so_far

        for source, copy in zip(own, own_copy):
            plgpu.copy_gmem_to_smem(source, copy, own_arrived)
        for step in range(STAGES):
            fetch(step)
        plgpu.barrier_wait(own_arrived)
        return jax.lax.fori_loop(1, steps, advance, advance(0, None, is_diagonal=True))

    return pl.run_scoped(
        run,
        [_shared(ref) for ref in own],
        [_shared(ref, STAGES) for ref in others(0)],
        plgpu.Barrier(num_arrivals=len(own)),
        plgpu.Barrier(num_arrivals=len(others(0)), num_barriers=STAGES),
    )


def _store(*pairs: tuple[Array, Ref]) -> None:
    def run(*staged: Ref) -> None:
        for (value, target), copy in zip(pairs, staged):
            copy[...] = value.astype(target.dtype)
        plgpu.commit_smem()
        for (_, target), copy in zip(pairs, staged):
            plgpu.copy_smem_to_gmem(copy, target)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    pl.run_scoped(run, *(_shared(target) for _, target in pairs))


def _shared(like: Ref, *leading: int) -> Any:
    """Room in shared memory. The tensor cores read bfloat16 there in swizzled tiles."""
    transforms: tuple = ()
    if like.dtype == jnp.bfloat16:
        columns = min(like.shape[-1], 64)
        transforms = plgpu.TilingTransform((8, columns)), plgpu.SwizzleTransform(2 * columns)
    return plgpu.SMEM((*leading, *like.shape), like.dtype, transforms=transforms)


def _products(*pairs: tuple[Ref, Ref]) -> list[Array]:
    """a @ b.T of each pair, all in flight together."""

    def run(*results: Ref) -> list[Array]:
        for result, (a, b) in zip(results, pairs):
            plgpu.wgmma(result, a, b.transpose((1, 0)))
        return [result[...] for result in results]

    return pl.run_scoped(run, *[plgpu.ACC(TILE, jnp.float32)] * len(pairs))


def _product(a: Array, b: Ref) -> Array:
    def run(result: Ref) -> Array:
        plgpu.wgmma(result, a, b)
        return result[...]

    return pl.run_scoped(run, plgpu.ACC(b.shape, jnp.float32))


def _hide(
    scores: Array, query_tags: Ref, key_tags: Ref, axis: int, is_diagonal: bool, options: Options
) -> Array:
    """`Visibility.mask`, on a tile whose queries lie along `axis`."""
    if is_diagonal:
        places = partial(plgpu.broadcasted_iota, jnp.int32, TILE, layout=plgpu.Layout.WGMMA)
        scores = jnp.where(places(axis) >= places(1 - axis), scores, -jnp.inf)
    if options.packed:
        of_query, of_key = (
            partial(_load, query_tags, axis=axis),
            partial(_load, key_tags, axis=1 - axis),
        )
        branch = of_key(BRANCH)
        sees = (of_query(EXAMPLE) == of_key(EXAMPLE)) & (
            (branch == 0) | (branch == of_query(BRANCH))
        )
        scores = jnp.where(sees, scores, -jnp.inf)
    return scores


def _drop(
    tiles: list[Array], query_tags: Ref, key_tags: Ref, axis: int, options: Options
) -> list[Array]:
    """Zeroes only. The survivors are scaled up once, as results are stored."""
    if not options.rate:
        return tiles
    factors = _load(query_tags, QUERY_FACTOR, axis), _load(key_tags, KEY_FACTOR, 1 - axis)
    kept = is_kept(*factors, options.rate)
    return [jnp.where(kept, tile, 0.0) for tile in tiles]


def _load(scalars: Ref, which: int, axis: int) -> Array:
    """One scalar of each token, as a tile in which the tokens lie along `axis`."""
    layout = plgpu.Layout.WGMMA.reduce(1 - axis)
    return _spread(plgpu.layout_cast(scalars[which], layout), axis)


def _spread(vector: Array, axis: int, shape: tuple[int, ...] = TILE) -> Array:
    return jax.lax.broadcast_in_dim(vector, shape, [axis])

"""Which items make a step, and how they are packed into a few fixed shapes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt1_jax.data.batch import Batch
from gpt1_jax.data.datasets import Dataset, Examples, RowItems, Windows

# A step needs more or fewer rows, as its examples happen to pack. We pack the first steps, and
# choose a few shapes that hold these shares of them.
SAMPLED_STEPS = 48
SHAPE_QUANTILES = (0.4, 0.8, 0.97)
ROOMY = 1.25  # the size of the shape for all other steps, relative to the largest of those
TILE = 64  # the tokens that a fused attention kernel takes at a time
COMPILATION_STEPS = 8  # compiling for one more shape takes at least as long as this many steps
ATTENTION_COST = 1 / 4000  # of one more token in a row, relative to all of a token's other work


class Order:
    """The items of every step, as a function of (seed, step). Steps run on across epochs."""

    def __init__(self, dataset: Dataset, batch_size: int, seed: int, even: bool = False) -> None:
        """With `even`, each step mixes short and long examples, so that one shape fits most."""
        self.count, self.batch_size = len(dataset), batch_size

        def epoch(number: int) -> NDArray:
            items = dataset.items(rng := np.random.default_rng([seed, number]))
            if not (even and isinstance(dataset, Examples)):
                return items
            # Sort them into as many piles as a batch has examples, and deal one from each in turn.
            by_size = items[np.argsort(dataset.sizes[items], kind="stable")]
            turns = np.arange(self.count) % batch_size
            piles = np.split(by_size, np.cumsum(np.bincount(turns))[:-1])
            items[np.argsort(turns, kind="stable")] = np.concatenate(
                list(map(rng.permutation, piles))
            )
            return items

        self._epoch = lru_cache(2)(epoch)

    def __call__(self, step: int) -> NDArray:
        epochs, places = np.divmod(step * self.batch_size + np.arange(self.batch_size), self.count)
        return np.concatenate([self._epoch(n)[places[epochs == n]] for n in np.unique(epochs)])


def pack(dataset: Dataset, items: NDArray, length: int) -> list[RowItems]:
    """Rows of `length` places. Each example, longest first, goes into the first row with room."""
    if isinstance(dataset, Windows) or 2 * dataset.shortest > length:
        return [[item] for item in items]
    rows: list[list[int]] = [[] for _ in items]
    room = np.full(len(items), length)
    for item in items[np.argsort(-dataset.sizes[items], kind="stable")]:
        row = np.argmax(room >= dataset.sizes[item])
        rows[row].append(item)
        room[row] -= dataset.sizes[item]
    return [row for row in rows if row]


class Shape(NamedTuple):
    slices: int
    rows: int  # in one slice, over all devices
    length: int

    @property
    def capacity(self) -> int:
        return self.slices * self.rows


@dataclass(frozen=True)
class Slicing:
    """How a step's rows are divided among the devices, and into slices that fit their memory."""

    devices: int = 1
    slice_tokens: int = 2048  # the most that one device computes at once
    slices: int | None = None  # None is as many as it takes
    # Each shape of batch takes a compilation. On a GPU, or in a brief run on a CPU, a second one
    # costs more time than padding all batches to one shape does.
    one_shape: bool = False
    is_brief: bool = False
    steps: int | None = None  # of the run, if compilations are to be weighed against padding

    def shape(self, rows: int, length: int) -> Shape:
        per_device = -(-rows // self.devices)
        fewest = -(-per_device // max(1, self.slice_tokens // length))
        # A few more slices may need fewer rows of padding.
        options = [self.slices] if self.slices else range(fewest, 2 * fewest)
        slices = min(options, key=lambda count: count * -(-per_device // count))
        return Shape(slices, -(-per_device // slices) * self.devices, length)


class StepBatches:
    """The batch of every step. Packing changes where its examples lie, never which they are."""

    def __init__(self, dataset: Dataset, order: Order, slicing: Slicing) -> None:
        self.dataset, self.order, self.slicing = dataset, order, slicing
        if isinstance(dataset, Windows):
            self.shapes = [slicing.shape(order.batch_size, dataset.length)]
        elif slicing.one_shape:
            length = TILE * math.ceil(max(dataset.length, 2 * TILE) / TILE)
            rows = max(len(pack(dataset, order(step), length)) for step in range(SAMPLED_STEPS))
            self.shapes = [slicing.shape(min(math.ceil(ROOMY * rows), order.batch_size), length)]
        elif slicing.is_brief:
            needed = [
                len(pack(dataset, order(step), dataset.length)) for step in range(SAMPLED_STEPS)
            ]
            most = min(math.ceil(np.mean(needed) + 4 * np.std(needed)), order.batch_size)
            self.shapes = [slicing.shape(most, dataset.length)]
        else:
            self.shapes = self._cheapest_shapes(dataset)

    def __call__(self, step: int, host: int = 0, hosts: int = 1) -> Batch:
        """This host's rows of the step, as (slices, rows, ...). It reads no others."""
        rows, shape = self._plan(self.order(step))
        rows += [[]] * (shape.capacity - len(rows))
        mine = np.arange(shape.capacity).reshape(shape.slices, hosts, -1)[:, host]
        batch = self.dataset.fill([rows[index] for index in mine.flat], shape.length)
        return batch.map(lambda field: field.reshape(*mine.shape, *field.shape[1:]))

    def _plan(self, items: NDArray) -> tuple[list[RowItems], Shape]:
        length = self.shapes[0].length
        if isinstance(self.dataset, Windows) or self.dataset.sizes[items].max() <= length:
            rows = pack(self.dataset, items, length)
            for shape in self.shapes:
                if shape.capacity >= len(rows):
                    return rows, shape
        # Steps that are larger than usual, or hold an outlier, share one roomy shape.
        length = max(length, self.dataset.length)
        rows = pack(self.dataset, items, length)
        roomy = math.ceil(ROOMY * self.shapes[-1].capacity * self.shapes[-1].length / length)
        return rows, self.slicing.shape(roomy * math.ceil(len(rows) / roomy), length)

    def _cheapest_shapes(self, dataset: Examples) -> list[Shape]:
        """Finds the row length that costs least, by trying several on the first steps.

        Long rows leave less room unused, but attention costs more in them.
        """
        usual = int(np.quantile(dataset.sizes, 1 - 0.02 / self.order.batch_size, method="higher"))
        steps = [self.order(step) for step in range(SAMPLED_STEPS)]
        steps = [items[dataset.sizes[items] <= usual] for items in steps]

        def fit(length: int) -> tuple[float, list[Shape]]:
            needed = [max(1, len(pack(dataset, items, length))) for items in steps]
            counts = np.quantile(needed, SHAPE_QUANTILES, method="higher")
            shapes = list(dict.fromkeys(self.slicing.shape(int(n), length) for n in counts))
            capacities = [shape.capacity for shape in shapes]
            taken = [
                min([c for c in capacities if c >= n] or [math.ceil(ROOMY * n)]) for n in needed
            ]
            compiling = COMPILATION_STEPS * len(set(taken)) / (self.slicing.steps or math.inf)
            return sum(taken) * length * (1 + length * ATTENTION_COST) * (1 + compiling), shapes

        longer = [n for n in (64, 96, 128, 192, 256, 320, 384, 512, 640, 768) if n > usual]
        if self.slicing.steps:  # a little more room in each row may let one shape hold every step
            longer += [math.ceil(usual * n / 16) for n in range(17, 22)]
        return min(map(fit, [usual, *longer]))[1]


def batches_in_order(dataset: Dataset, slicing: Slicing) -> Iterator[tuple[list[RowItems], Batch]]:
    """Yields every item once, in batches of one shape, along with the items in each row."""
    length = dataset.length
    if isinstance(dataset, Examples) and dataset.shortest < length:
        length = max(length, min(256, dataset.target_count))
        length = round_up(length, bits=2 if length <= 256 else 3)  # long rows make padding dear
    rows: list[RowItems] = []
    items = dataset.items()
    most = max(1, slicing.slice_tokens // length) * slicing.devices
    count = 0
    for start in range(0, len(items), 4096):
        rows += pack(dataset, items[start : start + 4096], length)
        is_last = start + 4096 >= len(items)
        count = count or min(most, slicing.devices * round_up(-(-len(rows) // slicing.devices)))
        while len(rows) >= count or (rows and is_last):
            taken, rows = rows[:count], rows[count:]
            yield taken, dataset.fill(taken + [[]] * (count - len(taken)), length)


def padded_length(length: int, context: int) -> int:
    """One of a few lengths, so that most texts find their program compiled already."""
    return min(context, round_up(max(16, length)))


def round_up(size: int, bits: int = 1) -> int:
    """Rounds up to a number with only `bits` significant bits: with 1, to a power of two.

    JAX compiles a program for each shape that it meets, so fewer sizes mean less waiting.
    """
    unit = 1 << max(0, size.bit_length() - bits)
    return -(-size // unit) * unit

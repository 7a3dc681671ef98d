"""How a model's layers lie in a cache's pool, and how many bytes they take there. Arithmetic only.

Attention layers with the same window and the same kind of head form a *group*. A *block* holds `block_size` tokens of
every layer of one group, and a *state* the arrays of every recurrent layer. So the pool has a *size class* for each
group, and one for states.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numkv.core.errors import DTypeError
from numkv.core.formats import FLOAT32, GROUP, Format, parse_cache_formats
from numkv.models.layers import AttentionLayer, Layer, state_of

_LINE = 64  # where blocks of several sizes share memory, each starts on a cache line
STATES_IN_A_STEP = 3  # a sequence's state, the one before it, to which it can be truncated, and the next one


class Part(NamedTuple):
    """One of the arrays that a head stores, with so many `items` for each token."""

    name: str
    items: int
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return self.items * self.dtype.itemsize


class Head(NamedTuple):
    """What a KV head stores for a token."""

    head_dim: int
    value_dim: int
    latent: bool
    key_format: Format
    value_format: Format

    @property
    def parts(self) -> list[Part]:
        """The rows, and then their scales."""
        sides = [("key", self.key_format, self.head_dim), ("value", self.value_format, self.value_dim)]
        sides = sides[:1] if self.latent else sides
        return [Part(f"{side}s", stored.row_items(dim), stored.item) for side, stored, dim in sides] + [
            Part(f"{side}_scales", *((-(-dim // GROUP), np.dtype(np.uint32)) if stored.grouped else (1, FLOAT32.dtype)))
            for side, stored, dim in sides
            if stored.quantised
        ]

    def offsets(self, rows: int) -> list[int]:
        """Where each part of so many rows starts, and where they end."""
        offsets, parts = [0], self.parts
        alignments = [part.dtype.itemsize for part in parts]
        for part, following in zip(parts, [*alignments[1:], max(alignments)], strict=True):
            offsets.append(_round_up(offsets[-1] + rows * part.nbytes, following))
        return offsets


class Group(NamedTuple):
    """`starts` says, by layer, where its parts start in a block."""

    window: int | None
    head: Head
    starts: dict[int, int]


class Layout(NamedTuple):
    """`sizes` has the bytes of each group's block, and last those of a state, if there are states.

    `state_starts` says, by layer and name, where each array starts in a state.
    """

    layers: tuple[Layer, ...]
    block_size: int
    groups: list[Group]
    state_starts: dict[int, dict[str, int]]
    sizes: list[int]

    @property
    def unit(self) -> int:
        """The bytes in which the pool counts."""
        return math.gcd(*self.sizes)

    @property
    def order(self) -> list[int]:
        """The size classes as they lie in memory. The states, or else the second largest blocks, are at its end."""
        by_size = sorted(range(len(self.groups)), key=self.sizes.__getitem__)
        order = by_size[-1:] + by_size[:-1]
        return [*order, len(self.groups)] if self.state_starts else order

    @property
    def slack(self) -> int:
        """The bytes that are not counted, since a class between two others may lose them to its alignment."""
        return sum(self.sizes[number] - self.unit for number in self.order[1:-1])


def _round_up(count: int, size: int) -> int:
    return -(-count // size) * size


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


def head_of(layer: AttentionLayer, dtype: Any) -> Head:
    keys, values = parse_cache_formats(dtype if layer.dtype is None else layer.dtype)
    if layer.latent and keys is not values:
        raise DTypeError("dtype", "dtype is a pair, but a latent cache stores its values as keys")
    return Head(layer.head_dim, layer.value_dim or layer.head_dim, layer.latent, keys, values)


def layout_of(layers: Sequence[Layer], dtype: Any, block_size: int) -> Layout:
    """For checked `layers`, of which those without a format of their own take `dtype`."""
    groups: dict[tuple[int | None, Head], Group] = {}
    sizes: dict[tuple[int | None, Head], int] = {}
    state_starts: dict[int, dict[str, int]] = {}
    state_bytes = 0
    for index, layer in enumerate(layers):
        if isinstance(layer, AttentionLayer):
            kind = window, head = layer.sliding_window, head_of(layer, dtype)
            groups.setdefault(kind, Group(window, head, {})).starts[index] = start = sizes.get(kind, 0)
            sizes[kind] = start + head.offsets(layer.num_kv_heads * block_size)[-1]
        if state := state_of(layer):
            for name, (shape, item) in state.arrays.items():
                state_starts.setdefault(index, {})[name] = state_bytes
                state_bytes += _round_up(math.prod(shape) * item.itemsize, _LINE)
    every = [*sizes.values(), *([state_bytes] if state_starts else [])]
    every = [_round_up(size, _LINE) for size in every] if len(every) > 1 else every
    return Layout(tuple(layers), block_size, list(groups.values()), state_starts, every)


class Load(NamedTuple):
    """The most that a pool is to hold: so many `sequences`, which each reach `tokens` tokens.

    In one step, `prefilling` of them (by default all) take up to `chunk` tokens (by default all), and the others one.
    If prompts are compressed, a layer with full attention then holds at most `kept` tokens of a sequence.
    """

    tokens: int
    sequences: int = 1
    rollback: int = 16
    chunk: int | None = None
    prefilling: int | None = None
    kept: int | None = None


def _counts(layout: Layout, load: Load) -> list[int]:
    """The blocks of each size class at the peak."""
    prefilling = load.sequences if load.prefilling is None else min(load.prefilling, load.sequences)

    def blocks(window: int | None, in_prompt: bool) -> int:
        most = load.tokens if in_prompt or load.kept is None else load.kept
        if window is not None:  # the first token that is needed may be the last of its block
            new = (load.chunk or load.tokens) if in_prompt else 1
            most = window - 1 + load.rollback + new + layout.block_size - 1
        return blocks_for(min(most, load.tokens), layout.block_size)

    counts = [
        prefilling * blocks(group.window, True) + (load.sequences - prefilling) * blocks(group.window, False)
        for group in layout.groups
    ]
    return [*counts, STATES_IN_A_STEP * load.sequences] if layout.state_starts else counts


def pool_bytes(layout: Layout, load: Load) -> int:
    """The `max_bytes` with which a cache holds that load, if its sequences share nothing."""
    return layout.slack + sum(count * size for count, size in zip(_counts(layout, load), layout.sizes, strict=True))


def bytes_by_layer(layout: Layout, load: Load) -> list[tuple[int, int]]:
    """What each layer takes of that for keys and values, and for states. Only padding is left out."""
    counts, tokens = _counts(layout, load), {}
    for group, count in zip(layout.groups, counts, strict=False):
        for index in group.starts:
            heads = layout.layers[index].num_kv_heads  # type: ignore[union-attr]
            tokens[index] = count * group.head.offsets(heads * layout.block_size)[-1]
    states = [counts[-1] * state.nbytes if state else 0 for state in map(state_of, layout.layers)]
    return [(tokens.get(index, 0), state) for index, state in enumerate(states)]

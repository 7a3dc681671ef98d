"""How a model's layers lie in a cache's pool, and how many bytes they take there. Arithmetic only.

Attention layers with the same window and the same kind of head form a *group*. A *block* holds `block_size` tokens of
every head of one group, a *page* those of a single head, and a *state* the arrays of every recurrent layer. In a format
that is scaled by channel, a block or page is *exact*, in float16, or *rounded*. The pool has a *size class* for each.
"""

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numkv.core.errors import BoundsError, DTypeError
from numkv.core.formats import FLOAT16, FLOAT32, GROUP, TILE, Format, parse_cache_formats
from numkv.models.layers import AttentionLayer, Layer, state_of
from numkv.paged.tiles import Tiling

_LINE = 64  # where blocks of several sizes share memory, each starts on a cache line
EXACT_FIRST, _LEAST_RECENT = 4, 16  # the tokens at either end that are not rounded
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
    """What a KV head stores for a token, until its block is `rounded` to that format."""

    head_dim: int
    value_dim: int
    latent: bool
    key_format: Format
    value_format: Format
    rounded: Format | None = None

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

    def tiling(self, heads: int, block_size: int) -> Tiling:
        assert self.rounded is not None
        return Tiling(self.rounded, heads, block_size, self.head_dim, self.value_dim, self.latent)

    def nbytes(self, heads: int, block_size: int, is_rounded: bool) -> int:
        return self.tiling(heads, block_size).nbytes if is_rounded else self.offsets(heads * block_size)[-1]


class Group(NamedTuple):
    """`heads` says, by layer, which of a block's heads are its own."""

    window: int | None
    head: Head
    heads: dict[int, range]

    @property
    def width(self) -> int:
        return sum(map(len, self.heads.values()))


class Kind(NamedTuple):
    """What a size class holds."""

    group: int
    is_page: bool = False
    is_rounded: bool = False


class Layout(NamedTuple):
    """`sizes` has the bytes of each of the `kinds`, and last those of a state, if there are states.

    The first kinds are the groups' exact blocks. `state_starts` says, by layer and name, where each array starts in a
    state.
    """

    layers: tuple[Layer, ...]
    block_size: int
    groups: list[Group]
    state_starts: dict[int, dict[str, int]]
    sizes: list[int]
    kinds: Sequence[Kind] = ()

    @property
    def pages(self) -> list[int]:
        """The size classes that only sequences with unequal heads use."""
        return [number for number, kind in enumerate(self.kinds) if kind.is_page]

    @property
    def usual_sizes(self) -> list[int]:
        return [size for number, size in enumerate(self.sizes) if number not in self.pages]

    @property
    def token_bytes(self) -> int:
        """What a token takes in all groups, once it is rounded."""
        last = {kind.group: size for kind, size in zip(self.kinds, self.sizes, strict=False) if not kind.is_page}
        return sum(last.values()) // self.block_size

    @property
    def grain(self) -> int:
        """The bytes in which the pool counts."""
        return math.gcd(*self.sizes)

    @property
    def alignment(self) -> int:
        """The pool's size is a multiple of it."""
        return math.gcd(*self.usual_sizes)

    @property
    def is_one_group(self) -> bool:
        return len(self.groups) == 1 and not self.state_starts

    @property
    def unit(self) -> int:
        """The bytes in which users count: if all layers are in one group, a block of it, in its larger form."""
        return max(self.usual_sizes) if self.is_one_group else self.alignment

    @property
    def order(self) -> list[int]:
        """The size classes as they lie in memory. The states, or else the second largest blocks, are at its end."""
        count = len(self.sizes) - bool(self.state_starts)
        by_size = sorted(set(range(count)).difference(self.pages), key=lambda number: (self.sizes[number], number))
        order = by_size[-1:] + by_size[:-1] + [count] * bool(self.state_starts)
        last = max(len(order) - 1, 1)
        return order[:last] + self.pages + order[last:]

    @property
    def slack(self) -> int:
        """The bytes that are not counted, since a class between two others may lose them to its alignment."""
        lost = (self.sizes[n] - (self.grain if n in self.pages else self.alignment) for n in self.order[1:-1])
        return _round_up(sum(lost), self.alignment)

    @property
    def least(self) -> int:
        """The bytes of the smallest pool that can take a token."""
        first = sum(self.sizes[: len(self.groups)]) + (self.sizes[-1] if self.state_starts else 0)
        return self.slack + _round_up(first, self.unit)


def _round_up(count: int, size: int) -> int:
    return -(-count // size) * size


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


def recent_tokens(rollback: int) -> int:
    """How many of a sequence's latest tokens are not rounded."""
    return max(_LEAST_RECENT, rollback)


def head_of(layer: AttentionLayer, dtype: Any) -> Head:
    keys, values = parse_cache_formats(dtype if layer.dtype is None else layer.dtype, by_channel=True)
    if layer.latent and keys is not values:
        raise DTypeError("dtype", "dtype is a pair, but a latent cache stores its values as keys")
    formats = (FLOAT16, FLOAT16, keys) if keys.by_channel else (keys, values, None)
    return Head(layer.head_dim, layer.value_dim or layer.head_dim, layer.latent, *formats)


def layout_of(
    layers: Sequence[Layer], dtype: Any, block_size: int | None = None, *, learns_heads: bool = False
) -> Layout:
    """For checked `layers`, of which those without a format of their own take `dtype`.

    A cache that `learns_heads` from its first tokens may find more than were declared.
    """
    alike: dict[tuple[int | None, Head], Group] = {}
    state_starts: dict[int, dict[str, int]] = {}
    state_bytes = 0
    for index, layer in enumerate(layers):
        if isinstance(layer, AttentionLayer):
            window, head = layer.sliding_window, head_of(layer, dtype)
            heads = alike.setdefault((window, head), Group(window, head, {})).heads
            first = next(reversed(heads.values()), range(0)).stop
            heads[index] = range(first, first + layer.num_kv_heads)
        if state := state_of(layer):
            for name, (shape, item) in state.arrays.items():
                state_starts.setdefault(index, {})[name] = state_bytes
                state_bytes += _round_up(math.prod(shape) * item.itemsize, _LINE)
    groups = list(alike.values())
    block_size = block_size or (TILE if any(group.head.rounded for group in groups) else 16)
    if block_size < EXACT_FIRST and any(group.head.rounded for group in groups):
        reason = f"in a format that is scaled by channel, the first block keeps {EXACT_FIRST} tokens exact"
        raise BoundsError("block_size", f"block_size is {block_size}, but {reason}")
    kinds = [Kind(number) for number in range(len(groups))]
    kinds += [Kind(number, is_rounded=True) for number, group in enumerate(groups) if group.head.rounded]
    line = _LINE if len(kinds) + bool(state_starts) > 1 else 1
    sizes = [
        _round_up(groups[number].head.nbytes(groups[number].width, block_size, is_rounded), line)
        for number, _, is_rounded in kinds
    ]
    can_part = [group.window is None and (group.width > 1 or learns_heads) for group in groups]
    pages = [kind._replace(is_page=True) for kind in kinds if can_part[kind.group]]
    sizes += [groups[number].head.nbytes(1, block_size, is_rounded) for number, _, is_rounded in pages]
    sizes += [state_bytes] if state_starts else []
    return Layout(tuple(layers), block_size, groups, state_starts, sizes, kinds + pages)


class Load(NamedTuple):
    """The most that a pool is to hold: so many `sequences`, which each reach `tokens` tokens.

    In one step, `prefilling` of them (by default all) take any number of tokens, and the others one. If a layer has a
    window, that number is at most `chunk`.
    If prompts are compressed, a layer with full attention then holds at most `kept` tokens of a sequence.
    """

    tokens: int
    sequences: int = 1
    rollback: int = 16
    chunk: int | None = None
    prefilling: int | None = None
    kept: int | None = None


def _blocks(layout: Layout, group: Group, load: Load, in_prompt: bool) -> tuple[int, int]:
    """The exact and the rounded blocks that take as many bytes as one sequence ever does in a group."""
    size, recent = layout.block_size, recent_tokens(load.rollback)
    most = min(load.tokens, load.tokens if in_prompt or load.kept is None else load.kept)
    ripe, new = (most - recent) // size - 1, most if in_prompt else 1
    if group.window is not None:  # the first token that is needed may be the last of its block
        ripe, new = (load.tokens - recent) // size - 1, (load.chunk or load.tokens) if in_prompt else 1
        most = max(group.window - 1 + load.rollback, recent if group.head.rounded else 0) + new + size - 1
    count = blocks_for(min(most, load.tokens), size)
    if group.head.rounded is None or ripe < 1:
        return count, 0
    latest = blocks_for(recent + size - 1, size)
    ends = min(1 + latest, count)
    twice = min(latest, blocks_for(new, size), ripe)  # a block that a step rounds stays exact too, until the commit
    if group.head.nbytes(1, size, True) > group.head.nbytes(1, size, False):  # tiny heads are padded when rounded
        return ends + twice, count + 1
    # A step after a truncation may hold one block a third time: as it was rounded before.
    return ends + twice, count - ends + (twice == 1)


def _counts(layout: Layout, load: Load) -> list[int]:
    """The blocks of each size class at the peak."""
    prefilling = load.sequences if load.prefilling is None else min(load.prefilling, load.sequences)

    def blocks(kind: Kind, in_prompt: bool) -> int:
        return 0 if kind.is_page else _blocks(layout, layout.groups[kind.group], load, in_prompt)[kind.is_rounded]

    counts = [
        prefilling * blocks(kind, True) + (load.sequences - prefilling) * blocks(kind, False) for kind in layout.kinds
    ]
    return [*counts, STATES_IN_A_STEP * load.sequences] if layout.state_starts else counts


def pool_bytes(layout: Layout, load: Load) -> int:
    """The `max_bytes` with which a cache holds that load, if its sequences share nothing."""
    held = sum(count * size for count, size in zip(_counts(layout, load), layout.sizes, strict=True))
    return layout.slack + _round_up(held, layout.unit) + _spare_unit(layout)


def _spare_unit(layout: Layout) -> int:
    """Where blocks are not whole units, a step's need is rounded up and what is free is rounded down."""
    return layout.unit if layout.unit > layout.alignment else 0


def bytes_by_layer(layout: Layout, load: Load) -> list[tuple[int, int]]:
    """What each layer takes of that for keys and values, and for states. Only padding is left out."""
    counts, tokens = _counts(layout, load), collections.Counter[int]()
    for kind, count in zip(layout.kinds, counts, strict=False):
        group = layout.groups[kind.group]
        for index, heads in group.heads.items():
            tokens[index] += count * group.head.nbytes(len(heads), layout.block_size, kind.is_rounded)
    states = [counts[-1] * state.nbytes if state else 0 for state in map(state_of, layout.layers)]
    return [(tokens[index], state) for index, state in enumerate(states)]

"""What a back end offers to the operations."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from numkv.core.operands import Array, Indices, Plane, Scoring, Sequences, Transform
from numkv.core.replays import Recorder

HOST = "cpu"


class Backend(Protocol):
    """Arrays are rows, as `numkv.core.operands` describes; arguments are checked and not empty.

    A method may return a `Recorder`, with which its caller can repeat the call on other arrays.
    """

    LONGEST: int  # attention refuses this many keys, or query rows of a KV head
    INTERLEAVES: bool  # whether keys scaled by channel lie `[item, token]` in a head's block, and not `[token, item]`

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Array: ...

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> Array: ...

    def from_host(self, array: np.ndarray) -> Array:
        """A private, contiguous host array as one of this device."""

    def scatter(
        self,
        key: Array,
        value: Array,
        key_rows: Array,
        value_rows: Array,
        slots: Indices,
        sources: Indices | None = None,
    ) -> Recorder | None:
        """Copy the bits of each token, in slot order, to its slot. Any dtype.

        With `sources`, the tokens are those slots of `key` and `value`, none of which is written.
        """

    def write_kv(self, key: Array, value: Array | None, keys: Plane, values: Plane, slots: Indices) -> Recorder | None:
        """Convert float tokens to the planes' formats, and store them with any dynamic scales."""

    def write_tiles(
        self, key: Array, value: Array | None, keys: Plane, values: Plane, blocks: Indices, again: bool
    ) -> None:
        """`write_kv` to all slots of these blocks, for keys scaled by channel, from float32 or float16 tokens.

        `numkv.reference._tiles` says how they are rounded, and what changes if they are rounded `again`.
        """

    def read_kv(self, keys: Plane, values: Plane, slots: Indices, key: Array, value: Array) -> None:
        """`key` and `value` are float32, or of their plane's dtype if that is not quantised."""

    def copy_blocks(self, sources: Sequence[Array], targets: Sequence[Array], src: Indices, dst: Indices) -> None:
        """Copy bits between each source and its target, whose layouts may differ."""

    def attend(
        self,
        query: Array,
        keys: Plane,
        values: Plane,
        sequences: Sequences,
        scoring: Scoring,
        out: Array,
        lse: Array | None,
    ) -> Recorder | None:
        """`out` and `lse` are shaped like the query, with the values' channels and with one."""

    def attention_mass(self, query: Array, keys: Plane, sequences: Sequences, scoring: Scoring, mass: Array) -> None:
        """`mass` is contiguous zeros, `[sequence, head, key]`. The sequences have no `kv_heads`."""

    def attention_scores(
        self, query: Array, keys: Plane, sequences: Sequences, scoring: Scoring, unseen: float | None, scores: Array
    ) -> None:
        """Each query's scores, with `unseen` outside its range of keys; or if that is None, their softmax.

        `scores` is shaped like the query, with at least a channel for each key. The keys are not int4 or uint8.
        """

    def merge_attention(self, outputs: Sequence[Array], lses: Sequence[Array], out: Array, lse: Array) -> None:
        """Every lse has one channel."""

    def apply_rope(
        self, x: Array, positions: Indices, cos: Array, sin: Array, interleaved: bool, out: Array
    ) -> Recorder | None:
        """The tables are `[position, 1, pair]`, and `out` may be `x`. A negative position skips its token."""

    def transform(self, source: Array, steps: Transform, target: Array, slots: Indices | None) -> None:
        """Take each float or int32 token, in slot order, through `steps` to its slot: by default, the same one.

        `target` has one value in each item, is not in chunks, and may be `source`.
        """

"""The arguments of the attention kernels, and the sizes of their tiles.

The *rows* of a sequence and a KV head are its (query, head of the group) pairs, query by query. They all read
the same keys, so a kernel loads each key once for several rows.
"""

from typing import Annotated, Any, NamedTuple, cast

from numkv.core.operands import CHUNK, Scoring
from numkv.cpu.attention.lookahead import Lookahead
from numkv.cpu.attention.micro_kernels import FLOATS, micro_kernel
from numkv.cpu.compiler.structs import Float32, Floats, Ints, MutableStruct, RefType, Strided
from numkv.cpu.compiler.target import LANES
from numkv.cpu.formats.scales import UNSCALED, Scaling

# Both kernels sum a tile of keys from zero and then add it to the total: a running float32 sum drifts.
DECODE_KEYS = 256
DECODE_ROWS = 32  # a sequence with more rows takes the prefill kernel
RUN_KEYS = 16  # every head takes this many before any takes more, so that each layout is read nearly in order
SCORE_PITCH = DECODE_KEYS + CHUNK  # room for a register tile's overrun; also spreads rows over cache sets
DOTS_PITCH = (RUN_KEYS + 3) * LANES  # a vector for each key of a run, and for a register tile's overrun

PREFILL_KEYS = 128
PANEL_VECTORS = 3
PANEL_ROWS = PANEL_VECTORS * LANES
PANEL_HEIGHT = micro_kernel(FLOATS).panel

# A row's softmax state is its padded weighted sum of values, then a chunk with these two numbers.
PEAK, TOTAL = 0, 1


class Piece(NamedTuple):
    """One item of work: some rows of some KV heads of a sequence, against the keys from `start` to `stop`.

    It is number `split` of the `splits` pieces that share its rows. If there are several, their states lie one
    after the other from `partials`, and they count themselves done at `arrival`.
    """

    sequence: int
    table: int  # where the sequence's block table starts
    first_token: int
    first_position: int
    first_head: int
    heads: int
    first_row: int
    rows: int
    start: int
    stop: int
    split: int = 0
    splits: int = 1
    partials: int = 0
    arrival: int = 0


class Regions(NamedTuple):
    """Where each array starts in a thread's scratch, in floats."""

    queries: int
    state: int
    sums: int
    scores: int
    bias: int
    per_row: int
    query_units: int
    per_key: int
    keys: int
    values: int
    dots: int
    weight_factors: int
    narrow_queries: int
    narrow_keys: int
    narrow_values: int
    key_units: int
    value_units: int


class Work(NamedTuple):
    pieces: Annotated[Any, RefType(Piece)]
    piece_count: int
    tables: Ints
    rounded: Ints  # `Sequences.rounded`
    group: int
    partials: int  # where they start in the shared scratch, after the counts of arrivals
    regions: Regions


class Side(NamedTuple):
    """Keys or values. Functions are given by address, so only those that a plane needs are compiled."""

    rows: Strided = None
    scaling: Scaling = UNSCALED
    widen: int = 0
    sweep: int = 0
    float_sweep: int = 0  # if `sweep` first stages the rows as float32
    fold_scales: int = 0
    gain: Float32 = 1.0  # how much too small the sweep's results are
    evens_first: int = False  # the order of each chunk's channels in the sweep
    round_queries: int = 0  # for a sweep of keys in integers


class Options(NamedTuple):
    """`numkv.core.operands.Scoring`, field for field."""

    scale: Float32
    left: int
    right: int
    softcap: Float32
    slopes: Floats
    sinks: Floats
    mask: Strided


def as_options(scoring: Scoring) -> Options:
    """A kernel checks that the two have the same fields."""
    return cast(Options, scoring)


class Job(NamedTuple):
    """Where tables mix two formats, `keys` and `values` are the rounded ones, and set the padding and the rotation."""

    work: Work
    keys: Side
    values: Side
    exact_keys: Side
    exact_values: Side
    options: Options
    widen_mask: int
    query: Strided
    widen_query: int
    numbers: int  # what prefill may take queries and the cache for: see `micro_kernels`
    out: Strided
    narrow_out: int
    lse: Strided


class Upcoming(MutableStruct):
    """What the next sweep reads, to prefetch: at least one key, and the heads from `first_head` on."""

    side: Annotated[Any, RefType(Side)]
    start: int
    stop: int
    first_head: int


class Sweep(MutableStruct):
    """One tile of keys of some heads. Each row has `SCORE_PITCH` scores and a vector: its query or its sums."""

    table: Ints
    start: int
    stop: int
    first_head: int
    heads: int
    first_row: int
    rows: int
    vectors: Floats
    scores: Floats
    dots: Floats  # four rows of `DOTS_PITCH`
    following: int  # the address that will be read after this tile, to prefetch
    upcoming: Upcoming
    factors: Floats  # for weights as integers
    spare: Floats
    scales: Annotated[Any, RefType(Scaling)]  # those that are read before their sweep, to prefetch; or null
    passes: int  # over keys that are scaled by channel


class Run(MutableStruct):
    """Adjacent keys of one head in one block: where their rows and their int4 groups start."""

    address: int
    groups: int
    token: int  # in the block
    first: int  # counting from the start of the tile
    keys: int
    tile: Annotated[Any, RefType(Sweep)]
    ahead: Lookahead

"""Attention and attention mass: pick the kernels, look up the step's plan, and launch."""

import functools
from collections.abc import Callable, Collection, Iterator

from numkv.core.formats import CACHE_FORMATS, INT8, UINT8, Format
from numkv.core.memo import once
from numkv.core.operands import Array, Plane, Scoring, Sequences
from numkv.core.replays import Recorder
from numkv.cuda.attention import decode, general, prefill
from numkv.cuda.attention.job import PIECE_BYTES, Job, Side
from numkv.cuda.attention.mass import weigh_keys
from numkv.cuda.attention.merge import merge
from numkv.cuda.attention.plan import LONGEST, Kernels, Plan, Problem, plan_attention, plan_mass, plan_scores
from numkv.cuda.attention.scores import store_scores
from numkv.cuda.attention.terms import OPERANDS
from numkv.cuda.compiler.grid import divisor
from numkv.cuda.compiler.jit import Kernel
from numkv.cuda.formats.codes import FLOAT32
from numkv.cuda.formats.rows import NO_ROWS, Rows, allows_vectors, channels_of, describe, describe_as
from numkv.cuda.runtime import driver
from numkv.cuda.runtime.queue import Queue, call
from numkv.cuda.runtime.replay import record

# The most channels of keys and of values. A smaller head is padded with zeros, which are not read from the cache.
_LATENT_DIMS = 576, 512
FAST_DIMS = (64, 64), (128, 128), (256, 256), _LATENT_DIMS
_FAST_CAPABILITY = 8, 0
_NO_SIDE = Side(rows=NO_ROWS, scales=NO_ROWS, groups=NO_ROWS, dim=0, width=0, rotated=False)


def variants(capability: tuple[int, int], formats: Collection[Format] = CACHE_FORMATS.values()) -> Iterator[Kernel]:
    """Every kernel that a call on caches of these formats can launch."""
    yield from (general.general, merge, weigh_keys, store_scores)
    for dims in FAST_DIMS if capability >= _FAST_CAPABILITY else ():
        yield from (decode.decode(*pair, *dims) for pair in decode.pairs(dims[0]) if set(pair) <= set(formats))
        yield from (prefill.prefill(stored, dims[0]) for stored in prefill.FORMATS if stored in formats)
        if dims != _LATENT_DIMS and any(stored.quantised and stored in OPERANDS for stored in formats):
            yield prefill.prefill(None, dims[0])


def _side(plane: Plane, dim: int) -> tuple[Side, bool]:
    """The plane as kernels see it, and whether it can be read in vectors."""
    rows, packed = describe_as(plane.rows, plane.format), plane.format.grouped
    if packed:
        rows = rows._replace(chunk_stride=rows.channel_stride, channel_stride=0)
    width = channels_of(plane.rows) * plane.format.item_channels
    scales, groups = describe(plane.scales), describe_as(plane.groups, None)
    side = Side(rows=rows, scales=scales, groups=groups, dim=dim, width=width, rotated=plane.rotated)
    return side, packed or allows_vectors(plane.rows)


def _fast_kernels(query: Array, keys: Plane, values: Plane, value_dim: int) -> Kernels:
    """Decode takes any query. Prefill rounds it to 16 bits, which only a quantised cache's accuracy allows."""
    key_side, key_vectors = once(_side, keys, query.shape[-1])
    value_side, value_vectors = once(_side, values, value_dim)
    dims = next((each for each in FAST_DIMS if each[0] >= key_side.width and each[1] >= value_side.width), None)
    if dims is None or not (key_vectors and value_vectors) or driver.capability() < _FAST_CAPABILITY:
        return Kernels()
    pair, tall, wide = (keys.format, values.format), None, dims == _LATENT_DIMS
    if pair == (UINT8, UINT8):
        return Kernels(decode.decode(INT8, INT8, *dims))
    if not set(pair) <= OPERANDS.keys():
        return Kernels()
    if keys.format.quantised and values.format.quantised:
        tall = None if wide else prefill.prefill(None, dims[0])
    elif keys.format is values.format and keys.format in prefill.FORMATS and query.dtype == keys.format.dtype:
        latent = key_side.rows == value_side.rows and value_side.dim <= key_side.dim
        tall = None if wide and not latent else prefill.prefill(keys.format, dims[0])
    short = decode.decode(*pair, *dims) if pair in decode.pairs(dims[0]) else None
    return Kernels(short, tall if tall and tall.shared_bytes <= driver.max_shared_bytes() else None, wide)


def _plan_table(sequences: Sequences, make_plan: Callable[[Sequences, Problem], Plan], problem: Problem) -> Array:
    return once(make_plan, sequences, problem).table()


def _block_tables(sequences: Sequences) -> Array:
    return sequences.block_tables


def _run(
    queue: Queue,
    make_plan: Callable[[Sequences, Problem], Plan],
    kernels: Kernels,
    query: Array,
    keys: Plane,
    values: Side,
    sequences: Sequences,
    scoring: Scoring,
    out: Rows,
    lse: Rows,
    **extra: float,
) -> None:
    _, block_size, kv_heads = keys.rows.shape[:3]
    group, bounds = query.shape[-2] // kv_heads, (min(scoring.left, 2 * LONGEST), min(scoring.right, 2 * LONGEST))
    problem = Problem(group, kv_heads, values.dim, *bounds, kernels)
    plan = once(make_plan, sequences, problem)
    table, tables = queue.resident(_plan_table, sequences, make_plan, problem), sequences.block_tables
    job = Job(
        query=describe(query),
        keys=once(_side, keys, query.shape[-1])[0],
        values=values,
        out=out,
        lse=lse,
        mask=describe(scoring.mask),
        slopes=0 if scoring.slopes is None else scoring.slopes.address,
        sinks=0 if scoring.sinks is None else scoring.sinks.address,
        scale=scoring.scale,
        softcap=scoring.softcap,
        left=problem.left,
        right=problem.right,
        tables=queue.resident(_block_tables, sequences) if tables.size else 0,
        block_size=divisor(min(max(block_size, 1), LONGEST)),
        kv_heads=kv_heads,
        group=group,
        zeros=table,
        partials=queue.scratch(plan.partial_bytes) if plan.partial_bytes else 0,
    )
    for kernel, shared_bytes, pieces, merges, rows in plan.launches:
        first_piece, first_merge = table + pieces.start * PIECE_BYTES, table + merges.start * PIECE_BYTES
        queue.launch(kernel, len(pieces) * kv_heads, shared_bytes, job=job, pieces=first_piece, **extra)
        if merges:
            queue.launch(merge, len(merges) * kv_heads * rows, 0, job=job, pieces=first_merge, most_rows=rows)


def attend(
    query: Array, keys: Plane, values: Plane, sequences: Sequences, scoring: Scoring, out: Array, lse: Array | None
) -> Recorder:
    options = scoring.mask, scoring.slopes, scoring.sinks
    with call(query, *options, out, lse, *keys.arrays, *values.arrays) as queue:
        kernels, results = _fast_kernels(query, keys, values, out.shape[-1]), (describe(out), describe(lse))
        value_side, _ = once(_side, values, out.shape[-1])
        _run(queue, plan_attention, kernels, query, keys, value_side, sequences, scoring, *results)
    return functools.partial(record, queue, None)


def attention_mass(query: Array, keys: Plane, sequences: Sequences, scoring: Scoring, mass: Array) -> None:
    with call(query, scoring.mask, scoring.slopes, scoring.sinks, mass, *keys.arrays) as queue:
        tokens, heads, _ = query.shape
        pairs = queue.scratch(tokens * heads * 8)
        peaks_and_factors = Rows(address=pairs, token_stride=heads * 8, head_stride=8, channel_stride=4, format=FLOAT32)
        out = describe(mass[:, None])
        _run(queue, plan_mass, Kernels(), query, keys, _NO_SIDE, sequences, scoring, out, peaks_and_factors)


def attention_scores(
    query: Array, keys: Plane, sequences: Sequences, scoring: Scoring, unseen: float | None, scores: Array
) -> None:
    with call(query, scoring.mask, scoring.slopes, scoring.sinks, scores, *keys.arrays) as queue:
        out, extra = describe(scores), {"columns": scores.shape[-1], "softmax": unseen is None, "unseen": unseen or 0.0}
        _run(queue, plan_scores, Kernels(), query, keys, _NO_SIDE, sequences, scoring, out, NO_ROWS, **extra)

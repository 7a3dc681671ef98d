"""Attention and attention mass: pick the kernels, look up the step's plan, and launch."""

import functools
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

from numkv.core.formats import CACHE_FORMATS, CHANNEL_FORMATS, FLOAT16, INT8, TILE, UINT8, Format
from numkv.core.memo import once
from numkv.core.operands import Array, Plane, Scoring, Sequences
from numkv.core.replays import Recorder
from numkv.cuda.attention import decode, general, prefill
from numkv.cuda.attention.job import PIECE_BYTES, Job, Side
from numkv.cuda.attention.mass import weigh_keys
from numkv.cuda.attention.merge import merge
from numkv.cuda.attention.plan import (
    LONGEST,
    Kernels,
    Plan,
    Problem,
    heads_each,
    plan_attention,
    plan_mass,
    plan_scores,
)
from numkv.cuda.attention.scores import store_scores
from numkv.cuda.attention.terms import OPERANDS, ROUNDED_OPERANDS
from numkv.cuda.compiler.grid import divisor
from numkv.cuda.compiler.jit import Kernel
from numkv.cuda.formats.channels import describe_plane
from numkv.cuda.formats.codes import FLOAT32
from numkv.cuda.formats.rows import (
    NO_ROWS,
    VECTOR_BYTES,
    Rows,
    allows_vectors,
    channels_of,
    describe,
    describe_as,
    widest_access,
)
from numkv.cuda.runtime import driver
from numkv.cuda.runtime.queue import Queue, call
from numkv.cuda.runtime.replay import record

FORMATS = (*CACHE_FORMATS.values(), *CHANNEL_FORMATS.values())
# The most channels of keys and of values. A smaller head is padded with zeros, which are not read from the cache.
_LATENT_DIMS = 576, 512
FAST_DIMS = (64, 64), (128, 128), (256, 256), _LATENT_DIMS
_FAST_CAPABILITY = 8, 0
_NO_SIDE = Side(rows=NO_ROWS, scales=NO_ROWS, groups=NO_ROWS, steps=NO_ROWS, dim=0, width=0, rotated=False)


def variants(capability: tuple[int, int], formats: Collection[Format] = FORMATS) -> Iterator[Kernel]:
    """Every kernel that a call on caches of these formats can launch."""
    yield from (general.general, merge, weigh_keys, store_scores)
    chosen = {*formats, *(FLOAT16 for stored in formats if stored.by_channel)}
    for dims in FAST_DIMS if capability >= _FAST_CAPABILITY else ():
        for keys, values in decode.pairs(dims[0]):
            if keys in chosen and (values in chosen or keys.by_channel):
                yield decode.decode(keys, values, *dims)
        yield from (prefill.prefill(stored, dims[0]) for stored in prefill.FORMATS if stored in chosen)
        if dims != _LATENT_DIMS and any(stored.quantised for stored in chosen & {*OPERANDS, *ROUNDED_OPERANDS}):
            yield prefill.prefill(None, dims[0])


def _side(plane: Plane, dim: int) -> tuple[Side, bool]:
    """The plane as kernels see it, and whether it can be read in vectors."""
    stored, measured = plane.format, describe_as(plane.groups, None)
    side = Side(
        rows=describe_plane(plane),
        scales=describe(plane.scales),
        groups=NO_ROWS if stored.by_channel else measured,
        steps=measured if stored.by_channel else NO_ROWS,
        dim=dim,
        width=channels_of(plane.rows) * stored.item_channels,
        rotated=plane.rotated,
    )
    if stored.grouped:  # Decode loads a token's groups together. They are aligned unless a pool has laid them out.
        count = channels_of(plane.groups)
        return side, widest_access(measured, 4, count) == math.gcd(4 * count, VECTOR_BYTES)
    return side, allows_vectors(plane.rows) and (not stored.by_channel or allows_vectors(plane.groups))


def _fast_dims(keys: Plane, values: Plane, dim: int, value_dim: int) -> tuple[int, int] | None:
    (key_side, key_vectors), (value_side, value_vectors) = once(_side, keys, dim), once(_side, values, value_dim)
    if not (key_vectors and value_vectors) or driver.capability() < _FAST_CAPABILITY:
        return None
    sizes = [_LATENT_DIMS] if values.format.by_channel else FAST_DIMS
    return next((each for each in sizes if each[0] >= key_side.width and each[1] >= value_side.width), None)


def _if_it_fits(tall: Kernel | None) -> Kernel | None:
    return tall if tall and tall.shared_bytes <= driver.max_shared_bytes() else None


def _fast_kernels(query: Array, keys: Plane, values: Plane, value_dim: int) -> Kernels:
    """Decode takes any query. Prefill rounds it to 16 bits, which only a quantised cache's accuracy allows."""
    dims = _fast_dims(keys, values, query.shape[-1], value_dim)
    if dims is None:
        return Kernels()
    pair, tall, wide = (keys.format, values.format), None, dims == _LATENT_DIMS
    if pair == (UINT8, UINT8):
        return Kernels(decode.decode(INT8, INT8, *dims))
    if not set(pair) <= OPERANDS.keys():
        return Kernels()
    if keys.format.quantised and values.format.quantised:
        tall = None if wide else prefill.prefill(None, dims[0])
    elif keys.format is values.format and keys.format in prefill.FORMATS and query.dtype == keys.format.dtype:
        latent = describe_plane(keys) == describe_plane(values) and value_dim <= query.shape[-1]
        tall = None if wide and not latent else prefill.prefill(keys.format, dims[0])
    short = decode.decode(*pair, *dims) if pair in decode.pairs(dims[0]) else None
    return Kernels(short, _if_it_fits(tall), wide)


def _with_rounded(exact: Kernels, query: Array, keys: Plane, values: Plane, value_dim: int) -> Kernels:
    """Both formats take the same kind of kernel. A key's channel may be so large that no query can be rounded."""
    dims, pair = _fast_dims(keys, values, query.shape[-1], value_dim), (keys.format, values.format)
    block_size = keys.rows.shape[1]
    if not (exact.decode and dims and pair in decode.pairs(dims[0])) or block_size % decode.STEP:
        return Kernels()
    prefills = dims != _LATENT_DIMS and query.itemsize == 2 and block_size % TILE == 0
    tall = _if_it_fits(prefill.prefill(None, dims[0])) if prefills else None
    return Kernels(exact.decode, tall and (exact.prefill or tall), False, decode.decode(*pair, *dims), tall)


def _arrays(*planes: Plane) -> list[Array | None]:
    return [array for plane in planes for each in (plane, plane.rounded) if each for array in each.arrays]


def _sides(keys: Plane, values: Plane | None, dim: int, value_dim: int) -> dict[str, Any]:
    return {"keys": once(_side, keys, dim)[0], "values": once(_side, values, value_dim)[0] if values else _NO_SIDE}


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
    values: Plane | None,
    value_dim: int,
    sequences: Sequences,
    scoring: Scoring,
    out: Rows,
    lse: Rows,
    **extra: float,
) -> None:
    _, block_size, kv_heads = keys.rows.shape[:3]
    group, bounds = query.shape[-2] // kv_heads, (min(scoring.left, 2 * LONGEST), min(scoring.right, 2 * LONGEST))
    problem = Problem(group, kv_heads, value_dim, *bounds, kernels)
    plan, heads = once(make_plan, sequences, problem), heads_each(sequences, kv_heads)
    table, tables = queue.resident(_plan_table, sequences, make_plan, problem), sequences.block_tables
    job = Job(
        query=describe(query),
        **_sides(keys, values, query.shape[-1], value_dim),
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
        kv_heads=heads,
        group=group,
        zeros=table,
        partials=queue.scratch(plan.partial_bytes) if plan.partial_bytes else 0,
    )
    jobs = [job]
    if keys.rounded:
        jobs.append(job._replace(**_sides(keys.rounded, values and values.rounded, query.shape[-1], value_dim)))
    for kernel, shared_bytes, pieces, rounded, merges, rows in plan.launches:
        first_piece, first_merge = table + pieces.start * PIECE_BYTES, table + merges.start * PIECE_BYTES
        queue.launch(kernel, len(pieces) * heads, shared_bytes, job=jobs[rounded], pieces=first_piece, **extra)
        if merges:
            queue.launch(merge, len(merges) * heads * rows, 0, job=job, pieces=first_merge, most_rows=rows)


def attend(
    query: Array, keys: Plane, values: Plane, sequences: Sequences, scoring: Scoring, out: Array, lse: Array | None
) -> Recorder:
    options = scoring.mask, scoring.slopes, scoring.sinks
    with call(query, *options, out, lse, *_arrays(keys, values)) as queue:
        value_dim, results = out.shape[-1], (describe(out), describe(lse))
        kernels = _fast_kernels(query, keys, values, value_dim)
        if keys.rounded and values.rounded:
            kernels = _with_rounded(kernels, query, keys.rounded, values.rounded, value_dim)
        _run(queue, plan_attention, kernels, query, keys, values, value_dim, sequences, scoring, *results)
    return functools.partial(record, queue, None)


def attention_mass(query: Array, keys: Plane, sequences: Sequences, scoring: Scoring, mass: Array) -> None:
    with call(query, scoring.mask, scoring.slopes, scoring.sinks, mass, *_arrays(keys)) as queue:
        tokens, heads, _ = query.shape
        pairs = queue.scratch(tokens * heads * 8)
        peaks_and_factors = Rows(address=pairs, token_stride=heads * 8, head_stride=8, channel_stride=4, format=FLOAT32)
        out = describe(mass[:, None])
        _run(queue, plan_mass, Kernels(), query, keys, None, 0, sequences, scoring, out, peaks_and_factors)


def attention_scores(
    query: Array, keys: Plane, sequences: Sequences, scoring: Scoring, unseen: float | None, scores: Array
) -> None:
    with call(query, scoring.mask, scoring.slopes, scoring.sinks, scores, *keys.arrays) as queue:
        out, extra = describe(scores), {"columns": scores.shape[-1], "softmax": unseen is None, "unseen": unseen or 0.0}
        _run(queue, plan_scores, Kernels(), query, keys, None, 0, sequences, scoring, out, NO_ROWS, **extra)

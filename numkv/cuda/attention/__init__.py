"""Attention and attention mass: pick the kernels, look up the step's plan, and launch."""

from collections.abc import Callable, Iterator

from numkv.cuda import driver
from numkv.cuda.attention import decode, general, prefill
from numkv.cuda.attention.job import PIECE_BYTES, Job, Side
from numkv.cuda.attention.mass import weigh_keys
from numkv.cuda.attention.merge import merge
from numkv.cuda.attention.plan import LONGEST, Plan, Problem, plan_attention, plan_mass
from numkv.cuda.attention.terms import OPERANDS
from numkv.cuda.calls import Queue, call
from numkv.cuda.codecs import FLOAT32
from numkv.cuda.jit import Kernel
from numkv.cuda.rows import NO_ROWS, Rows, allows_vectors, channels_of, describe
from numkv.operands import Array, Plane, Scoring, Sequences

_FAST_DIMS = 64, 128, 256  # A smaller head is padded with zeros, which are not read from the cache.
_NO_SIDE = Side(NO_ROWS, NO_ROWS, 0)


def variants() -> Iterator[Kernel]:
    """Every kernel that a call can launch."""
    yield from (general.general, merge, weigh_keys)
    yield from (decode.decode(stored, dim) for stored in OPERANDS for dim in _FAST_DIMS)
    yield from (prefill.prefill(stored, dim) for stored in prefill.FORMATS for dim in _FAST_DIMS)


def _side(plane: Plane) -> tuple[Side, bool]:
    """The plane as kernels see it, and whether it can be read in vectors."""
    if Side not in plane.memo:
        side = Side(describe(plane.rows), describe(plane.scales), channels_of(plane.rows))
        plane.memo[Side] = side, allows_vectors(plane.rows)
    return plane.memo[Side]


def _fast_kernels(query: Array, keys: Plane, values: Plane) -> tuple[Kernel | None, Kernel | None]:
    """Decode takes a query of any dtype. Prefill would round one that differs from the cache's."""
    (key_side, key_vectors), (value_side, value_vectors), stored = _side(keys), _side(values), keys.format
    dim = next((dim for dim in _FAST_DIMS if dim >= max(key_side.dim, value_side.dim)), None)
    if dim is None or values.format is not stored or stored not in OPERANDS or not (key_vectors and value_vectors):
        return None, None
    tall = prefill.prefill(stored, dim) if stored in prefill.FORMATS and query.dtype == stored.dtype else None
    return decode.decode(stored, dim), tall if tall and tall.shared_bytes <= driver.max_shared_bytes() else None


def _run(
    queue: Queue,
    make_plan: Callable[[Sequences, Problem], Plan],
    kernels: tuple[Kernel | None, Kernel | None],
    query: Array,
    keys: Plane,
    values: Side,
    sequences: Sequences,
    scoring: Scoring,
    out: Rows,
    lse: Rows,
) -> None:
    _, block_size, kv_heads = keys.rows.shape[:3]
    group, bounds = query.shape[-2] // kv_heads, (min(scoring.left, 2 * LONGEST), min(scoring.right, 2 * LONGEST))
    problem = Problem(group, kv_heads, values.dim, *bounds, *kernels)
    plan = sequences.memo.get(problem) or sequences.memo.setdefault(problem, make_plan(sequences, problem))
    table, tables = queue.resident(sequences.memo, problem, plan.table), sequences.block_tables
    job = Job(
        query=describe(query),
        keys=_side(keys)[0],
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
        tables=queue.resident(sequences.memo, "block_tables", lambda: tables) if tables.size else 0,
        table_stride=tables.shape[1] * tables.itemsize,
        block_size=min(max(block_size, 1), LONGEST),
        kv_heads=kv_heads,
        group=group,
        zeros=table,
        partials=queue.scratch(plan.partial_bytes) if plan.partial_bytes else 0,
    )
    for kernel, shared_bytes, pieces, merges, rows in plan.launches:
        queue.launch(kernel, len(pieces) * kv_heads, shared_bytes, job, table + pieces.start * PIECE_BYTES)
        if merges:
            queue.launch(merge, len(merges) * kv_heads * rows, 0, job, table + merges.start * PIECE_BYTES, rows)


def attend(
    query: Array, keys: Plane, values: Plane, sequences: Sequences, scoring: Scoring, out: Array, lse: Array | None
) -> None:
    options = scoring.mask, scoring.slopes, scoring.sinks
    with call(query, *options, out, lse, keys.rows, keys.scales, values.rows, values.scales) as queue:
        kernels, results = _fast_kernels(query, keys, values), (describe(out), describe(lse))
        _run(queue, plan_attention, kernels, query, keys, _side(values)[0], sequences, scoring, *results)


def attention_mass(query: Array, keys: Plane, sequences: Sequences, scoring: Scoring, mass: Array) -> None:
    with call(query, scoring.mask, scoring.slopes, scoring.sinks, mass, keys.rows, keys.scales) as queue:
        tokens, heads, _ = query.shape
        peaks_and_factors = Rows(queue.scratch(tokens * heads * 8), 0, heads * 8, 8, 0, 4, FLOAT32)
        out = describe(mass[:, None])
        _run(queue, plan_mass, (None, None), query, keys, _NO_SIDE, sequences, scoring, out, peaks_and_factors)

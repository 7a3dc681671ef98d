"""Attention and attention mass: look up the step's plan, describe the arrays, and launch."""

import functools

import numpy as np

from numkv.core.formats import ARRAY_FORMATS, BFLOAT16, FLOAT32, INT4, INT8, Format
from numkv.core.memo import once
from numkv.core.operands import CHUNK, Plane, Scoring, Sequences
from numkv.core.replays import Recorder
from numkv.cpu.attention.decode import decode, round_queries
from numkv.cpu.attention.dots import takes_integers
from numkv.cpu.attention.int4_scores import SPAN
from numkv.cpu.attention.int16_dot import DECODES_IN_INT16, HAS_INT16_DOT
from numkv.cpu.attention.job import FLOATS, INTEGER_DOTS, NIBBLES, PAIRS, Job, Side, as_options
from numkv.cpu.attention.plan import Launch, Problem, outline_of, plan_attention, plan_mass, renew_plan
from numkv.cpu.attention.prefill import prefill
from numkv.cpu.attention.sweeps import key_sweep, nibble_sweep, pair_sweep, value_sweep
from numkv.cpu.compiler.jit import compile_address
from numkv.cpu.formats.codecs import PerCodec, gain_of, loads_evens_first, swept_as
from numkv.cpu.formats.rows import narrow, widen, widener
from numkv.cpu.formats.scales import channel_rows, scaling_of
from numkv.cpu.runtime.kernel import Kernel
from numkv.cpu.runtime.replay import Renew, record

_NO_SIDE = Side()


def _quickest(plane: Plane, swept: Format, sweep: PerCodec) -> tuple[PerCodec, int]:
    """The sweep to use in the place of one in float32, and its arithmetic."""
    if DECODES_IN_INT16 and sweep is value_sweep and swept in (INT8, INT4):
        return pair_sweep, PAIRS
    if DECODES_IN_INT16 and sweep is key_sweep and plane.rotated:
        rows = plane.rows
        if rows.strides[-1] == rows.itemsize and rows.shape[-1] * CHUNK >= SPAN:
            return nibble_sweep, NIBBLES
    return sweep, INTEGER_DOTS if sweep is key_sweep and takes_integers(swept.name) else FLOATS


def _side(plane: Plane, sweep: PerCodec | None) -> Side:
    """Only a `sweep` that is asked for gets compiled."""
    rows = channel_rows(plane)
    in_place = plane.groups is not None or (rows.strides[-1] == rows.itemsize and rows.shape[-1] % CHUNK == 0)
    swept = swept_as(plane) if in_place else FLOAT32
    sweep, arithmetic = (None, FLOATS) if sweep is None else _quickest(plane, swept, sweep)
    return Side(
        rows=rows,
        scaling=scaling_of(plane),
        widen=widen[plane.format],
        sweep=0 if sweep is None else sweep[swept],
        in_place=in_place,
        gain=gain_of(swept),
        evens_first=loads_evens_first(swept),
        arithmetic=arithmetic,
        round_queries=compile_address(round_queries) if arithmetic in (INTEGER_DOTS, NIBBLES) else 0,
    )


def key_side(plane: Plane, kernel: Kernel) -> Side:
    return _side(plane, None if kernel is prefill else key_sweep)


def value_side(plane: Plane, kernel: Kernel) -> Side:
    return _side(plane, None) if kernel is prefill else _side(plane, value_sweep) if kernel is decode else _NO_SIDE


def _run(
    launches: list[Launch],
    query: np.ndarray,
    keys: Plane,
    values: Plane,
    scoring: Scoring,
    out: np.ndarray,
    lse: np.ndarray | None,
    renew: Renew | None = None,
) -> Recorder | None:
    in_int16 = HAS_INT16_DOT and (query.dtype == BFLOAT16.dtype or keys.format.quantised or values.format.quantised)
    jobs = [
        Job(
            work=launch.work,
            keys=once(key_side, keys, launch.kernel),
            values=once(value_side, values, launch.kernel),
            options=as_options(scoring),
            widen_mask=widener(scoring.mask),
            query=query,
            widen_query=widener(query),
            in_int16=in_int16,
            out=out,
            narrow_out=narrow[ARRAY_FORMATS[out.dtype]],
            lse=lse,
        )
        for launch in launches
    ]
    for launch in launches if len(launches) > 1 else ():  # the second must not be refused once the first has written
        launch.kernel.prepare(launch.scratch_floats, launch.shared_floats)
    for job, (kernel, _, nanoseconds, *sizes) in zip(jobs, launches, strict=True):
        launched = kernel.launch(job, nanoseconds, *sizes)
    is_plain = len(launches) == 1 and scoring.slopes is None and scoring.sinks is None
    return functools.partial(record, launched, job.work, renew=renew) if is_plain else None


def attend(
    query: np.ndarray,
    keys: Plane,
    values: Plane,
    sequences: Sequences,
    scoring: Scoring,
    out: np.ndarray,
    lse: np.ndarray | None,
) -> Recorder | None:
    heads, key_dim = query.shape[-2:]
    problem = Problem(heads, keys.rows.shape[2], key_dim, out.shape[-1], scoring.left, scoring.right)
    launches = once(plan_attention, sequences, problem)
    renew = functools.partial(renew_plan, problem, outline_of(launches))
    return _run(launches, query, keys, values, scoring, out, lse, renew)


def attention_mass(query: np.ndarray, keys: Plane, sequences: Sequences, scoring: Scoring, mass: np.ndarray) -> None:
    tokens, heads, key_dim = query.shape
    problem = Problem(heads, keys.rows.shape[2], key_dim, 0, scoring.left, scoring.right)
    peaks_and_totals = np.empty((tokens, heads, 2), np.float32)
    _run(once(plan_mass, sequences, problem), query, keys, keys, scoring, mass[:, None], peaks_and_totals)

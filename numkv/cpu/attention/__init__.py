"""Attention and attention mass: look up the step's plan, describe the arrays, and launch."""

import functools
from typing import Any

import numpy as np

from numkv.core.formats import ALL_FORMATS, BFLOAT16, FLOAT32, INT4, INT8, Format
from numkv.core.operands import CHUNK, Plane, Scoring, Sequences
from numkv.core.replays import Recorder
from numkv.cpu.attention.decode import decode, round_queries
from numkv.cpu.attention.dots import takes_integers
from numkv.cpu.attention.int4_scores import SPAN
from numkv.cpu.attention.int16_dot import DECODES_IN_WORDS, HAS_WORDS
from numkv.cpu.attention.job import FLOATS, INTEGER_DOTS, NIBBLES, PAIRS, Side
from numkv.cpu.attention.plan import Launch, Problem, plan_attention, plan_mass
from numkv.cpu.attention.prefill import prefill
from numkv.cpu.attention.sweeps import key_sweep, nibble_sweep, pair_sweep, value_sweep
from numkv.cpu.compiler.jit import compile_address
from numkv.cpu.formats.codecs import PerCodec, gain_of, loads_evens_first, swept_as
from numkv.cpu.formats.rows import narrow, widen
from numkv.cpu.formats.scales import UNSCALED, channel_rows, scaling_of
from numkv.cpu.runtime.replay import record

_NO_SIDE = Side(None, UNSCALED, 0, 0, 0, 1.0, 0, 0, 0)


def _quickest(plane: Plane, swept: Format, sweep: PerCodec) -> tuple[PerCodec, int]:
    """The sweep to use in the place of one in float32, and its arithmetic."""
    if DECODES_IN_WORDS and sweep is value_sweep and swept in (INT8, INT4):
        return pair_sweep, PAIRS
    if DECODES_IN_WORDS and sweep is key_sweep and plane.rotated:
        rows = plane.rows
        if rows.strides[-1] == rows.itemsize and rows.shape[-1] * CHUNK >= SPAN:
            return nibble_sweep, NIBBLES
    return sweep, INTEGER_DOTS if sweep is key_sweep and takes_integers(swept.name) else FLOATS


def _side(plane: Plane, sweep: PerCodec | None) -> Side:
    rows = channel_rows(plane)
    in_place = plane.groups is not None or (rows.strides[-1] == rows.itemsize and rows.shape[-1] % CHUNK == 0)
    swept = swept_as(plane) if in_place else FLOAT32
    sweep, arithmetic = (None, FLOATS) if sweep is None else _quickest(plane, swept, sweep)
    return Side(
        rows,
        scaling_of(plane),
        widen[plane.format],
        0 if sweep is None else sweep[swept],
        in_place,
        gain_of(swept),
        loads_evens_first(swept),
        arithmetic,
        compile_address(round_queries) if arithmetic in (INTEGER_DOTS, NIBBLES) else 0,
    )


def _sides(kernel: Any, keys: Plane, values: Plane) -> tuple[Side, Side]:
    """Only what `kernel` calls gets compiled."""
    if kernel is prefill:
        return _side(keys, None), _side(values, None)
    return _side(keys, key_sweep), _side(values, value_sweep) if kernel is decode else _NO_SIDE


def _run(
    launches: list[Launch], query: np.ndarray, keys: Plane, values: Plane, scoring: Scoring, results: tuple[Any, ...]
) -> Recorder | None:
    widen_mask = 0 if scoring.mask is None else widen[ALL_FORMATS[scoring.mask.dtype]]
    widen_query = widen[ALL_FORMATS[query.dtype]]
    in_words = HAS_WORDS and (query.dtype == BFLOAT16.dtype or keys.format.quantised or values.format.quantised)
    for launch in launches:
        if launch.kernel not in keys.memo:
            keys.memo[launch.kernel] = _sides(launch.kernel, keys, values)
        if len(launches) > 1:  # the second must not be refused once the first has written
            launch.kernel.prepare(launch.scratch_floats, launch.shared_floats)
    for kernel, work, nanoseconds, *sizes in launches:
        job = (
            work,
            *keys.memo[kernel],
            scoring,
            widen_mask,
            query,
            widen_query,
            in_words,
            *results,
        )  # a `Job`
        launched = kernel.launch(job, nanoseconds, *sizes)
    is_plain = len(launches) == 1 and scoring.slopes is None and scoring.sinks is None
    return functools.partial(record, launched, work) if is_plain else None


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
    problem = heads, keys.rows.shape[2], key_dim, out.shape[-1], scoring.left, scoring.right
    launches = sequences.memo.get(problem)
    if launches is None:
        launches = sequences.memo[problem] = plan_attention(sequences, Problem(*problem))
    return _run(launches, query, keys, values, scoring, (out, narrow[ALL_FORMATS[out.dtype]], lse))


def attention_mass(query: np.ndarray, keys: Plane, sequences: Sequences, scoring: Scoring, mass: np.ndarray) -> None:
    tokens, heads, key_dim = query.shape
    problem = Problem(heads, keys.rows.shape[2], key_dim, 0, scoring.left, scoring.right)
    launches = sequences.memo.get(problem)  # no attention has a value size of 0
    if launches is None:
        launches = sequences.memo[problem] = plan_mass(sequences, problem)
    _run(launches, query, keys, keys, scoring, (mass[:, None], 0, np.empty((tokens, heads, 2), np.float32)))

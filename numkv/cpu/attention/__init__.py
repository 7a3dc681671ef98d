"""Attention and attention mass: look up the step's plan, describe the arrays, and launch."""

import functools

import numpy as np

from numkv.core.formats import ARRAY_FORMATS, BFLOAT16, FLOAT32, GROUP, TILE
from numkv.core.memo import once
from numkv.core.operands import CHUNK, Plane, Scoring, Sequences
from numkv.core.replays import Recorder
from numkv.cpu.attention.decode import decode
from numkv.cpu.attention.factors import CHANNELS
from numkv.cpu.attention.folding import fold_scales
from numkv.cpu.attention.integer_keys import round_queries
from numkv.cpu.attention.job import Job, Side, as_options
from numkv.cpu.attention.micro_kernels import BFLOAT16S, FLOATS, INTEGERS, ROUNDED_INTEGERS
from numkv.cpu.attention.plan import Launch, Problem, outline_of, plan_attention, plan_mass, renew_plan
from numkv.cpu.attention.prefill import HAS_BFLOAT16, HAS_INT16, prefill
from numkv.cpu.attention.sweeps import key_sweeps, sweep_staged, value_sweeps
from numkv.cpu.compiler.jit import compile_address
from numkv.cpu.formats.codecs import PerCodec, gain_of, loads_evens_first, stores_integers, swept_as
from numkv.cpu.formats.rows import narrow, widener
from numkv.cpu.formats.scales import channel_rows, scaling_of, widener_of
from numkv.cpu.runtime.kernel import Kernel
from numkv.cpu.runtime.replay import Renew, record

_NO_SIDE = Side()


def _has_adjacent(plane: Plane, channels: int) -> bool:
    """Whether rows that are read in place consist of runs of so many channels, each in one piece of memory."""
    rows = plane.rows
    is_dense = rows.ndim == 4 and rows.strides[-1] == rows.itemsize
    return channels == CHUNK or (is_dense and rows.shape[-1] * plane.format.item_channels % channels == 0)


def _numbers(plane: Plane, sweeps: dict[int, PerCodec], rounded: bool) -> int | None:
    """What a sweep takes the plane's numbers for, or None if it cannot read them in place."""
    rows, has_integers = channel_rows(plane), INTEGERS in sweeps and stores_integers(swept_as(plane))
    if plane.format.by_channel:  # as a latent cache's values, the codes lie the wrong way
        return ROUNDED_INTEGERS if has_integers and sweeps is key_sweeps and rows.shape[1] % TILE == 0 else None
    if plane.groups is None and (rows.strides[-1] != rows.itemsize or rows.shape[-1] % CHUNK):
        return None
    if not has_integers:
        return FLOATS
    if sweeps is key_sweeps:  # an int4 query is rounded only once, which takes channels of one size
        fits = not plane.format.grouped or (plane.rotated and _has_adjacent(plane, GROUP))
    else:  # under a static scale, a sink with a small value would round the other weights away
        fits = plane.dynamic and _has_adjacent(plane, CHANNELS)
    return FLOATS if not fits else ROUNDED_INTEGERS if rounded else INTEGERS


def _side(plane: Plane, sweeps: dict[int, PerCodec], rounded: bool = False) -> Side:
    """Prefill has no `sweeps`."""
    side = Side(rows=channel_rows(plane), scaling=scaling_of(plane), widen=widener_of(plane))
    if not sweeps:
        return side
    side = side._replace(fold_scales=0 if plane.scales is None else compile_address(fold_scales))
    if (numbers := _numbers(plane, sweeps, rounded)) is None:
        return side._replace(sweep=compile_address(sweep_staged), float_sweep=sweeps[FLOATS][FLOAT32])
    swept = swept_as(plane)
    return side._replace(
        sweep=sweeps[numbers][swept],
        gain=gain_of(swept),
        evens_first=loads_evens_first(swept),
        round_queries=round_queries[swept] if numbers == INTEGERS and sweeps is key_sweeps else 0,
    )


def _sides(plane: Plane, sweeps: dict[int, PerCodec]) -> tuple[Side, Side]:
    """The main one, and the exact one."""
    side = _side(plane, sweeps)
    return (side, _NO_SIDE) if plane.rounded is None else (_side(plane.rounded, sweeps, rounded=True), side)


def key_sides(plane: Plane, kernel: Kernel) -> tuple[Side, Side]:
    return _sides(plane, {} if kernel is prefill else key_sweeps)


def value_sides(plane: Plane, kernel: Kernel) -> tuple[Side, Side]:
    if kernel not in (prefill, decode):
        return _NO_SIDE, _NO_SIDE
    return _sides(plane, {} if kernel is prefill else value_sweeps)


def _panel_numbers(query: np.ndarray, keys: Plane, values: Plane, scale: float) -> int:
    """Narrow numbers serve calls whose query or cache has far fewer digits than they keep."""
    is_short = query.dtype == BFLOAT16.dtype
    if HAS_BFLOAT16 and is_short and keys.format is values.format is BFLOAT16 and 2**-20 < abs(scale) < 2**20:
        return BFLOAT16S
    is_coarse = is_short or (keys.rounded or keys).format.quantised or values.format.quantised
    return INTEGERS if HAS_INT16 and is_coarse else FLOATS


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
    jobs = []
    for launch in launches:
        main_keys, exact_keys = once(key_sides, keys, launch.kernel)
        main_values, exact_values = once(value_sides, values, launch.kernel)
        job = Job(
            work=launch.work,
            keys=main_keys,
            values=main_values,
            exact_keys=exact_keys,
            exact_values=exact_values,
            options=as_options(scoring),
            widen_mask=widener(scoring.mask),
            query=query,
            widen_query=widener(query),
            numbers=_panel_numbers(query, keys, values, scoring.scale) if launch.kernel is prefill else FLOATS,
            out=out,
            narrow_out=narrow[ARRAY_FORMATS[out.dtype]],
            lse=lse,
        )
        jobs.append(job)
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

"""`python -m numkv demo`: one attention layer on random data, checked and timed."""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import numkv
from numkv.core.backend import HOST
from numkv.core.operands import Array
from numkv.cpu.compiler.target import LANES, VECTOR_UNIT
from numkv.dispatch import backends, parse_device
from numkv.interop.views import on_host

HEADS, KV_HEADS, HEAD_DIM, BLOCK_SIZE = 16, 4, 128, 16
PROMPT_LENS = (1000, 700, 333, 45)
TOLERANCES = {"float32": 2e-5, "float16": 1e-3}  # the promised relative error of a row, by the query's dtype
_GPU_CALLS = 20  # between two waits for the GPU


class Workload(NamedTuple):
    name: str
    batch: numkv.Batch
    query: Array


def _run_steps(rng: np.random.Generator, device: str = HOST) -> tuple[numkv.PagedCache, list[Workload]]:
    """Write every prompt, and then one more token each, to blocks scattered over a new cache."""
    lengths = np.array(PROMPT_LENS)
    table_ends = np.cumsum(lengths // BLOCK_SIZE + 1)
    tables = np.split(rng.permutation(table_ends[-1]), table_ends[:-1])
    cache = numkv.PagedCache.allocate(table_ends[-1], BLOCK_SIZE, KV_HEADS, HEAD_DIM, dtype="float16", device=device)
    batches = {
        "prefill": numkv.Batch(tables, lengths, query_lens=lengths, block_size=BLOCK_SIZE),
        "decode": numkv.Batch(tables, lengths + 1, block_size=BLOCK_SIZE),
    }
    steps = []
    for name, batch in batches.items():
        qkv = rng.standard_normal((len(batch.positions), HEADS + 2 * KV_HEADS, HEAD_DIM), np.float32)
        qkv = backends[device].from_host(qkv if device == HOST else qkv.astype(np.float16))
        query, key, value = qkv[:, :HEADS], qkv[:, HEADS:-KV_HEADS], qkv[:, -KV_HEADS:]
        numkv.write_kv(key, value, cache, batch)
        numkv.paged_attention(query, cache, batch)
        steps.append(Workload(name, batch, query))
    return cache, steps


def _plain_numpy(cache: numkv.PagedCache, step: Workload) -> Callable[[], np.ndarray]:
    """The same attention in float32 BLAS. Gathering and widening the cache, and the masks, are done beforehand."""
    batch, sequences = step.batch, []
    queries = np.split(on_host(step.query).astype(np.float32), batch.cu_seqlens_q[1:-1])
    for table, length, query in zip(batch.block_tables, batch.seq_lens, queries, strict=True):
        positions = np.arange(length)
        stored = numkv.read_kv(cache, table[positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE)
        key, value = (np.ascontiguousarray(on_host(half).swapaxes(0, 1), np.float32) for half in stored)
        future = positions > positions[-len(query) :, None, None]
        sequences.append((query, key, value, np.where(future, np.float32(-np.inf), np.float32(0))))

    def attend_sequence(query: np.ndarray, key: np.ndarray, value: np.ndarray, mask: np.ndarray) -> np.ndarray:
        tokens, length = len(query), key.shape[1]
        # The query heads of a group are rows of one product, so keys and values are not repeated.
        rows = (query * HEAD_DIM**-0.5).reshape(tokens, KV_HEADS, -1).swapaxes(0, 1).reshape(KV_HEADS, -1, HEAD_DIM)
        scores = rows @ key.mT
        by_token = scores.reshape(KV_HEADS, tokens, -1, length)
        by_token += mask
        scores -= scores.max(axis=-1, keepdims=True)
        weights = np.exp(scores, out=scores)
        out = weights @ value / weights.sum(axis=-1, keepdims=True)
        return out.reshape(KV_HEADS, tokens, -1).swapaxes(0, 1).reshape(query.shape)

    return lambda: np.concatenate([attend_sequence(*sequence) for sequence in sequences])


def _worst_error(result: np.ndarray, expected: np.ndarray) -> float:
    return float(np.max(np.linalg.norm(result - expected, axis=-1) / np.linalg.norm(expected, axis=-1)))


def _best_seconds(call: Callable[[], object]) -> float:
    # Long enough to outlast the other contestant's threads, which spin for a while after their last call.
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.4:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return min(times)


def _show_accuracy(cache: numkv.PagedCache, steps: list[Workload]) -> bool:
    tolerance, blocks, passed = TOLERANCES[steps[0].query.dtype.name], range(cache.num_blocks), True
    print(f"\nWorst relative error against the float64 reference (allowed: {tolerance:.0e})")
    copy = numkv.PagedCache.allocate(len(blocks), BLOCK_SIZE, KV_HEADS, HEAD_DIM, dtype=cache.dtype)
    numkv.copy_blocks(cache, blocks, blocks, target=copy)
    for name, batch, query in steps:
        expected = numkv.reference.paged_attention(on_host(query), copy, batch)
        error = _worst_error(on_host(numkv.paged_attention(query, cache, batch)), expected)
        print(f"  {name:<8}{len(query):>5} tokens  {error:9.1e}  {'ok' if error <= tolerance else 'FAILED'}")
        passed &= error <= tolerance
    return passed


def _show_refusal(cache: numkv.PagedCache) -> bool:
    print("\nA write whose last slot is past the end of the cache")
    slots = np.arange(cache.num_blocks * BLOCK_SIZE)
    before = [on_host(half).tobytes() for half in numkv.read_kv(cache, slots)]
    rows = backends[cache.device].from_host(np.ones((3, KV_HEADS, HEAD_DIM), np.float32))
    try:
        numkv.write_kv(rows, rows, cache, [0, 1, len(slots)])
    except numkv.BoundsError as error:
        print(f"  {type(error).__name__}: {error}")
    else:
        print("  FAILED: it was accepted")
        return False
    unchanged = before == [on_host(half).tobytes() for half in numkv.read_kv(cache, slots)]
    print("  The cache is unchanged, even in the two valid slots." if unchanged else "  FAILED: the cache changed")
    return unchanged


def _attention_seconds(cache: numkv.PagedCache, step: Workload) -> float:
    attend = partial(numkv.paged_attention, step.query, cache, step.batch)
    if cache.device == HOST:
        return _best_seconds(attend)

    def attend_and_wait() -> None:
        for _ in range(_GPU_CALLS):
            result = attend()
        on_host(result[0, 0])

    return _best_seconds(attend_and_wait) / _GPU_CALLS


def _describe(device: str) -> str:
    if device == HOST:
        return f"CPU back end, {VECTOR_UNIT} vectors of {LANES} floats, {numkv.get_num_threads()} thread(s)"
    from numkv.cuda.runtime import driver

    with driver.use_device(int(device.removeprefix("cuda:"))):
        return f"CUDA back end, {driver.device_name()}, float16 queries"


def _show_speed(cache: numkv.PagedCache, steps: list[Workload]) -> None:
    print("\nAttention time, beside NumPy's BLAS on a contiguous float32 copy of the cache")
    print(f"  {'':<8}{'numkv':>12}{'NumPy':>12}{'speed-up':>11}")
    for step in steps:
        ours = _attention_seconds(cache, step)
        plain = _best_seconds(_plain_numpy(cache, step))
        print(f"  {step.name:<8}{ours * 1e3:9.3f} ms{plain * 1e3:9.3f} ms{plain / ours:10.1f}x")


def main(device: str = HOST) -> int:
    """Print the demo, and return the exit status."""
    try:
        device = parse_device(device)
        print(f"numkv {numkv.__version__}: {_describe(device)}")
    except numkv.NumKVError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(f"Prompts of {', '.join(map(str, PROMPT_LENS))} tokens in one batch, then a decode step")
    print(f"{HEADS} query heads, {KV_HEADS} KV heads of size {HEAD_DIM}, float16 cache in blocks of {BLOCK_SIZE}")
    print("\nCompiling kernels (slow only the first time)...", end=" ", flush=True)
    started = time.perf_counter()
    cache, steps = _run_steps(np.random.default_rng(0), device)
    print(f"{time.perf_counter() - started:.1f} s")

    if not all([_show_accuracy(cache, steps), _show_refusal(cache)]):
        print("\nThe demo failed: numkv gives wrong results on this machine.", file=sys.stderr)
        return 1
    _show_speed(cache, steps)
    return 0

"""What `check.py` times: public calls on float16 tokens with shuffled blocks, each with a check of its result."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

import numkv
from numkv.cuda import memory

BLOCK_SIZE = 16
TOLERANCE = 4e-3  # A row's relative error, between two results that are each rounded to float16.
QUANTISED_TOLERANCE = 1e-2  # The same, on the values that a quantised cache reads back.
QUANTISATION_ERRORS = {"int8": 0.02, "float8_e4m3fn": 0.06, "int4": 0.16}  # About twice a normal row's.


class Sizes(NamedTuple):
    """By default every cache is several times an H100's 50 MB of L2. Prefills are (sequences, queries, keys)."""

    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    written: int = 65536
    decodes: tuple[tuple[int, ...], ...] = ((131072,), (2048,) * 64, (131072, *(2048,) * 15))
    prefills: tuple[tuple[int, int, int], ...] = ((16, 2048, 2048), (16, 256, 4096))


class Workload(NamedTuple):
    """It is judged by the `traffic` that it must read and write, or else against `sdpa`."""

    name: str
    run: Callable[[], Any]
    is_correct: Callable[[], bool]
    traffic: int = 0
    sdpa: Callable[[], Any] | None = None


def workloads(sizes: Sizes, torch_device: str) -> Iterator[Workload]:
    """One at a time, so that each frees its memory for the next."""
    rng = np.random.default_rng(0)
    yield from _writes(rng, sizes)
    for lengths in sizes.decodes:
        name = f"decode {len(lengths)} x up to {max(lengths):,}"
        yield _attention(name, rng, sizes, lengths, 1, torch_device)._replace(sdpa=None)
    for sequences, queries, keys in sizes.prefills:
        name = f"prefill {sequences} x {queries:,} on {keys:,}"
        yield _attention(name, rng, sizes, (keys,) * sequences, queries, torch_device)._replace(traffic=0)
    for dtype in QUANTISATION_ERRORS:
        yield _quantised_write(rng, sizes, dtype)
        lengths = max(sizes.decodes, key=len)
        name = f"decode {len(lengths)} x {max(lengths):,} {dtype}"
        yield _attention(name, rng, sizes, lengths, 1, torch_device, dtype)._replace(sdpa=None)


def _random(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32).astype(np.float16)


def _on_gpu(array: np.ndarray) -> Any:
    return memory.from_host(array, 0)


def _shuffled_tables(rng: np.random.Generator, lengths: tuple[int, ...]) -> list[list[int]]:
    ends = np.cumsum([-(-length // BLOCK_SIZE) for length in lengths])
    return [table.tolist() for table in np.split(rng.permutation(ends[-1]), ends[:-1])]


def _empty_cache(sizes: Sizes, tables: list[list[int]], dtype: str = "float16") -> numkv.PagedCache:
    blocks = sum(map(len, tables))
    return numkv.PagedCache.allocate(
        blocks, BLOCK_SIZE, sizes.kv_heads, sizes.dim, dtype=dtype, layout="HND", device="cuda:0"
    )


def _stored_bytes(cache: numkv.PagedCache, tokens: int) -> int:
    return tokens * cache.nbytes // (cache.num_blocks * BLOCK_SIZE)


def _read(cache: numkv.PagedCache, batch: numkv.Batch) -> np.ndarray:
    return np.array([each.copy_to_host() for each in numkv.read_kv(cache, batch)], np.float16)


def _rows_agree(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    expected = expected.astype(np.float32)
    return bool((np.linalg.norm(actual - expected, axis=-1) <= tolerance * np.linalg.norm(expected, axis=-1)).all())


def _writes(rng: np.random.Generator, sizes: Sizes) -> Iterator[Workload]:
    tokens = sizes.written
    rows = _random(rng, 2, tokens, sizes.kv_heads, sizes.dim)
    key, value = _on_gpu(rows)
    tables = _shuffled_tables(rng, (tokens,))
    batch = numkv.Batch(tables, [tokens], [tokens], block_size=BLOCK_SIZE)

    def workload(name: str, run: Callable[[], Any], read: Callable[[], Any]) -> Workload:
        def is_correct() -> bool:
            return np.array_equal([each.copy_to_host() for each in read()], rows)

        return Workload(f"{name} {tokens:,}", run, is_correct, traffic=2 * rows.nbytes)

    cache = _empty_cache(sizes, tables)
    yield workload("write_kv", lambda: numkv.write_kv(key, value, cache, batch), lambda: numkv.read_kv(cache, batch))

    cache = _empty_cache(sizes, tables)
    paged = key, value, cache.key_cache, cache.value_cache, batch.slot_mapping
    yield workload(
        "reshape_and_cache", lambda: numkv.reshape_and_cache(*paged, layout="HND"), lambda: numkv.read_kv(cache, batch)
    )

    dense = memory.zeros((2, 1, sizes.kv_heads, tokens, sizes.dim), rows.dtype, 0)
    new = [each.transpose(1, 0, 2)[None] for each in (key, value)]
    yield workload(
        "kv_cache_update", lambda: numkv.kv_cache_update(*dense, *new, 0), lambda: dense[:, 0].transpose(0, 2, 1, 3)
    )


def _quantised_write(rng: np.random.Generator, sizes: Sizes, dtype: str) -> Workload:
    tokens = sizes.written
    rows = _random(rng, 2, tokens, sizes.kv_heads, sizes.dim)
    key, value = _on_gpu(rows)
    tables = _shuffled_tables(rng, (tokens,))
    cache, batch = _empty_cache(sizes, tables, dtype), numkv.Batch(tables, [tokens], [tokens], block_size=BLOCK_SIZE)
    return Workload(
        f"write_kv {tokens:,} {dtype}",
        lambda: numkv.write_kv(key, value, cache, batch),
        lambda: _rows_agree(_read(cache, batch), rows, QUANTISATION_ERRORS[dtype]),
        rows.nbytes + _stored_bytes(cache, tokens),
    )


def _attention(
    name: str,
    rng: np.random.Generator,
    sizes: Sizes,
    lengths: tuple[int, ...],
    queries: int,
    torch_device: str,
    dtype: str = "float16",
) -> Workload:
    rows = _random(rng, 2, sum(lengths), sizes.kv_heads, sizes.dim)
    query = _random(rng, len(lengths) * queries, sizes.heads, sizes.dim)
    tables = _shuffled_tables(rng, lengths)
    cache, whole = _empty_cache(sizes, tables, dtype), numkv.Batch(tables, lengths, lengths, block_size=BLOCK_SIZE)
    numkv.write_kv(*_on_gpu(rows), cache, whole)
    rows, tolerance = (rows, TOLERANCE) if dtype == "float16" else (_read(cache, whole), QUANTISED_TOLERANCE)
    batch = numkv.Batch(tables, lengths, [queries] * len(lengths), block_size=BLOCK_SIZE)
    gpu_query, out = _on_gpu(query), _on_gpu(np.zeros_like(query))
    sdpa = _sdpa(query, rows, lengths, torch_device)

    def is_correct() -> bool:
        expected = torch.cat(sdpa()).transpose(1, 2).reshape(query.shape).float().cpu().numpy()
        return _rows_agree(out.copy_to_host(), expected, tolerance)

    traffic = _stored_bytes(cache, sum(lengths))
    return Workload(name, lambda: numkv.paged_attention(gpu_query, cache, batch, out=out), is_correct, traffic, sdpa)


def _sdpa(query: np.ndarray, rows: np.ndarray, lengths: tuple[int, ...], device: str) -> Callable[[], list[Any]]:
    """The same attention on dense tensors, in one call if the lengths are equal, and otherwise one a sequence."""
    heads, dim = query.shape[1:]
    queries = len(query) // len(lengths)
    groups = [(len(lengths), lengths[0])] if len(set(lengths)) == 1 else [(1, length) for length in lengths]

    def dense(array: np.ndarray, sequences: int) -> torch.Tensor:
        # Every query head gets its own keys, since not all of torch's fused kernels take groups.
        tensor = torch.from_numpy(array).to(device).repeat_interleave(heads // array.shape[1], dim=1)
        return tensor.reshape(sequences, -1, heads, dim).transpose(1, 2).contiguous()

    calls = []
    for sequences, length in groups:
        own_query, query = np.split(query, [sequences * queries])
        own_rows, rows = np.split(rows, [sequences * length], axis=1)
        calls.append(
            [*(dense(each, sequences) for each in (own_query, *own_rows)), causal_lower_right(queries, length)]
        )
    return lambda: [scaled_dot_product_attention(*arguments) for arguments in calls]

"""What `check.py` times: public calls on shuffled blocks, each with a check of its result against torch."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

import numkv
from numkv.core.formats import CHANNEL_FORMATS, TILE
from numkv.cuda.runtime import memory
from numkv.interop.views import as_array
from numkv.paged.tiles import Tiling, view_tiles, write_tiles
from numkv.paged.views import with_tiles

BLOCK_SIZE = 16
# A row's relative error, between two results that are each rounded; for a quantised cache, on what it reads back.
TOLERANCES = {"float32": 4e-3, "float16": 4e-3, "bfloat16": 2e-2}
QUANTISED_TOLERANCE = 1e-2
QUANTISATION_ERRORS = {"int8": 0.02, "float8_e4m3fn": 0.06, "float8_e5m2": 0.12, "int4": 0.16}  # Twice a normal row's.
ROUNDING_ERRORS = {"int8_channel": 0.02, "int4_channel": 0.18}


class Heads(NamedTuple):
    """With a `value_dim`, the cache is latent."""

    count: int
    kv_count: int
    dim: int
    value_dim: int | None = None

    def __str__(self) -> str:
        return f"{self.count}/{self.kv_count} x {self.dim}"


class Sizes(NamedTuple):
    """By default every cache is several times an H100's 50 MB of L2. Prefills are (sequences, queries, keys)."""

    heads: Heads = Heads(32, 8, 128)
    other_heads: tuple[Heads, ...] = (Heads(64, 8, 128), Heads(64, 16, 64), Heads(16, 4, 256))
    latent_heads: tuple[Heads, ...] = (Heads(16, 1, 576, 512), Heads(128, 1, 576, 512))
    written: int = 65536
    decodes: tuple[tuple[int, ...], ...] = ((2048,) * 64, (131072,), (131072, *(2048,) * 15))
    latent_decode: tuple[int, ...] = (8192,) * 64
    prefills: tuple[tuple[int, int, int], ...] = ((16, 2048, 2048), (16, 256, 4096))


TINY = Sizes(Heads(4, 2, 64), (), (Heads(2, 1, 576, 512),), 20, ((20, 20), (40, 3)), (20,), ((2, 20, 20), (1, 17, 40)))


class Workload(NamedTuple):
    """It is judged by the `traffic` that it must read and write, or else against `sdpa`; unless it has no target."""

    run: Callable[[], Any]
    is_correct: Callable[[], bool]
    traffic: int = 0
    sdpa: Callable[[], Any] | None = None
    has_target: bool = True


def workloads(sizes: Sizes, device: str) -> Iterator[tuple[str, Callable[[], Workload]]]:
    """Each one's name, and how to build it. torch computes on `device`: the GPU, or beside the interpreter the CPU."""
    for name, build, *args in _rows(sizes):
        yield name, functools.partial(build, device, *args)


def _rows(sizes: Sizes) -> Iterator[tuple[Any, ...]]:
    heads, batch = sizes.heads, sizes.decodes[0]
    yield "reshape_and_cache", _reshape_and_cache, heads, sizes.written
    yield "kv_cache_update", _kv_cache_update, heads, sizes.written
    for given, stored in [("float16", each) for each in ("float16", *QUANTISATION_ERRORS)] + [("float32", "float16")]:
        yield f"write_kv {given} to {stored}", _write, heads, sizes.written, given, stored
    for stored in CHANNEL_FORMATS:
        yield f"round float16 to {stored}", _round, heads, sizes.written, stored
    formats = *TOLERANCES, *QUANTISATION_ERRORS, ("int8", "int4"), *CHANNEL_FORMATS
    decodes = [(heads, lengths, "float16") for lengths in sizes.decodes[1:]]
    decodes += [(heads, batch, stored) for stored in formats]
    decodes += [
        (each, batch, stored) for each in sizes.other_heads for stored in ("float16", "int8", "int4", "int4_channel")
    ]
    decodes += [(each, sizes.latent_decode, stored) for each in sizes.latent_heads for stored in ("bfloat16", "int8")]
    for each, lengths, stored in decodes:
        name = stored if isinstance(stored, str) else "+".join(stored)
        yield f"decode {name}, {each}, {len(lengths)} of {max(lengths):,}", _attention, each, lengths, 1, stored
    for sequences, queries, keys in sizes.prefills:
        for stored in "float16", "bfloat16", "int8", "int4_channel":
            name = f"prefill {stored}, {sequences} of {queries:,} on {keys:,}"
            yield name, _attention, heads, (keys,) * sequences, queries, stored


def _random(device: str, dtype: str, *shape: int) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, device=device, dtype=getattr(torch, dtype))


def _on_gpu(tensor: torch.Tensor) -> Any:
    return tensor if tensor.is_cuda else memory.from_host(numkv.interop.dlpack.host_view(tensor.contiguous()), 0)


def _as_tensor(array: Any, device: str) -> torch.Tensor:
    return torch.from_numpy(array.copy_to_host().astype(np.float32)) if device == "cpu" else torch.from_dlpack(array)


def _read(cache: numkv.PagedCache, batch: numkv.Batch, device: str) -> list[torch.Tensor]:
    return [_as_tensor(each, device) for each in numkv.read_kv(cache, batch)]


def _rows_agree(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    expected = expected.float()
    return bool(((actual - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all())


def _empty_cache(
    heads: Heads, lengths: tuple[int, ...], stored: Any, size: int = BLOCK_SIZE
) -> tuple[numkv.PagedCache, numkv.Batch]:
    """A cache, and the batch that fills it."""
    ends = np.cumsum([-(-length // size) for length in lengths])
    tables = np.split(np.random.default_rng(0).permutation(ends[-1]), ends[:-1])
    latent = {"latent": True, "value_dim": heads.value_dim} if heads.value_dim else {}
    cache = numkv.PagedCache.allocate(
        ends[-1], size, heads.kv_count, heads.dim, dtype=stored, layout="HND", device="cuda:0", **latent
    )
    return cache, numkv.Batch(tables, lengths, lengths, block_size=size)


def _stored_bytes(cache: numkv.PagedCache, tokens: int) -> int:
    return tokens * cache.nbytes // (cache.num_blocks * cache.block_size)


def _write(device: str, heads: Heads, tokens: int, given: str, stored: str, call: Any = numkv.write_kv) -> Workload:
    rows = _random(device, given, 2, tokens, heads.kv_count, heads.dim)
    (key, value), (cache, batch) = _on_gpu(rows), _empty_cache(heads, (tokens,), stored)

    def is_correct() -> bool:
        return _rows_agree(torch.stack(_read(cache, batch, device)), rows.half(), QUANTISATION_ERRORS.get(stored, 0))

    return Workload(lambda: call(key, value, cache, batch), is_correct, rows.nbytes + _stored_bytes(cache, tokens))


def _empty_tiles(heads: Heads, blocks: int, stored: str) -> numkv.PagedCache:
    tiling = Tiling(CHANNEL_FORMATS[stored], heads.kv_count, TILE, heads.dim, heads.dim, latent=False)
    return view_tiles(memory.zeros((blocks, tiling.nbytes), np.dtype(np.uint8), 0), tiling)


def _round(device: str, heads: Heads, tokens: int, stored: str) -> Workload:
    """It has no target: a block is rounded once, and then read by every step."""
    blocks = np.random.default_rng(0).permutation(-(-tokens // TILE))
    rows = _random(device, "float16", 2, len(blocks) * TILE, heads.kv_count, heads.dim)
    (key, value), tiles = map(as_array, ("key", "value"), _on_gpu(rows)), _empty_tiles(heads, len(blocks), stored)
    batch = numkv.Batch([blocks], [len(key)], [len(key)], block_size=TILE)
    return Workload(
        lambda: write_tiles(key, value, tiles, blocks),
        lambda: _rows_agree(torch.stack(_read(tiles, batch, device)), rows, ROUNDING_ERRORS[stored]),
        rows.nbytes + tiles.nbytes,
        has_target=False,
    )


def _reshape_and_cache(device: str, heads: Heads, tokens: int) -> Workload:
    def call(key: Any, value: Any, cache: numkv.PagedCache, batch: numkv.Batch) -> None:
        numkv.reshape_and_cache(key, value, cache.key_cache, cache.value_cache, batch.slot_mapping, layout="HND")

    return _write(device, heads, tokens, "float16", "float16", call)


def _kv_cache_update(device: str, heads: Heads, tokens: int) -> Workload:
    rows = _random(device, "float16", 2, 1, heads.kv_count, tokens, heads.dim)
    new, caches = _on_gpu(rows), _on_gpu(torch.zeros_like(rows))
    return Workload(
        lambda: numkv.kv_cache_update(*caches, *new, 0),
        lambda: _rows_agree(_as_tensor(caches, device), rows, 0),
        2 * rows.nbytes,
    )


class _Step(NamedTuple):
    """With the keys and values that the cache reads back as, and the bytes that they take."""

    cache: numkv.PagedCache
    batch: numkv.Batch
    held: list[torch.Tensor]
    nbytes: int


def _filled(device: str, heads: Heads, lengths: tuple[int, ...], queries: int, stored: Any, dtype: str) -> _Step:
    rounds = stored in CHANNEL_FORMATS
    key, value = _on_gpu(_random(device, dtype, 2, sum(lengths), heads.kv_count, heads.dim))
    cache, whole = _empty_cache(heads, lengths, *(("float16", TILE) if rounds else (stored,)))
    numkv.write_kv(key, None if cache.latent else value, cache, whole)
    batch = numkv.Batch(whole.block_tables, lengths, [queries] * len(lengths), block_size=cache.block_size)
    held = _read(cache, whole, device)
    if not rounds:
        return _Step(cache, batch, held, _stored_bytes(cache, sum(lengths)))
    tiles = _empty_tiles(heads, cache.num_blocks, stored)
    write_tiles(*numkv.read_kv(cache, range(cache.num_blocks * TILE)), tiles, np.arange(cache.num_blocks))
    stops = np.maximum((np.array(lengths) - queries) // TILE - 1, 1) * TILE  # The latest tokens stay in float16.
    batch._sequences.rounded = np.stack([np.zeros_like(stops), stops], axis=1)
    is_rounded = torch.from_numpy(whole.positions < stops.repeat(lengths)).to(device)[:, None, None]
    held = [torch.where(is_rounded, *both) for both in zip(_read(tiles, whole, device), held, strict=True)]
    count = int(is_rounded.sum())
    nbytes = _stored_bytes(tiles, count) + _stored_bytes(cache, sum(lengths) - count)
    return _Step(with_tiles(cache, tiles), batch, held, nbytes)


def _attention(device: str, heads: Heads, lengths: tuple[int, ...], queries: int, stored: Any) -> Workload:
    dtype = stored if stored in TOLERANCES else "float16"
    cache, batch, held, nbytes = _filled(device, heads, lengths, queries, stored, dtype)
    query = _random(device, dtype, len(lengths) * queries, heads.count, heads.dim)
    gpu_query, out = _on_gpu(query), _on_gpu(torch.zeros_like(query[..., : cache.value_dim]))
    sdpa = _sdpa(query, *(each.to(query.dtype) for each in held), lengths)

    def is_correct() -> bool:
        expected = torch.cat(sdpa()).transpose(1, 2).reshape(out.shape)
        return _rows_agree(_as_tensor(out, device), expected, TOLERANCES.get(stored, QUANTISED_TOLERANCE))

    bound_by_memory = queries == 1 and heads.count <= 16 * heads.kv_count
    against = (nbytes, None) if bound_by_memory else (0, sdpa)
    return Workload(lambda: numkv.paged_attention(gpu_query, cache, batch, out=out), is_correct, *against)


def _sdpa(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, lengths: tuple[int, ...]) -> Callable[[], Any]:
    """The same attention on dense tensors, in one call if the lengths are equal, and otherwise one a sequence."""
    queries, kv_heads = len(query) // len(lengths), key.shape[1]
    group = query.shape[1] // kv_heads
    if queries == 1:  # A group's heads are as many queries, which see every key.
        query = query.unflatten(1, (kv_heads, group)).transpose(1, 2).flatten(0, 1)
    else:  # Every query head gets its own keys, since not all of torch's fused kernels take groups.
        key, value = (each.repeat_interleave(group, dim=1) for each in (key, value))
    parts = [lengths] if len(set(lengths)) == 1 else [(length,) for length in lengths]
    sizes = list(map(sum, parts))
    calls = [
        [each.unflatten(0, (len(part), -1)).transpose(1, 2).contiguous() for each in tensors]
        for part, *tensors in zip(parts, query.chunk(len(parts)), key.split(sizes), value.split(sizes), strict=True)
    ]
    if queries == 1:
        return lambda: [scaled_dot_product_attention(*each).flatten(1, 2)[:, :, None] for each in calls]
    return lambda: [scaled_dot_product_attention(*each, causal_lower_right(queries, lengths[0])) for each in calls]

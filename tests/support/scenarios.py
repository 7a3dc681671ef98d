"""Paged caches and attention steps, built on the device and on the host alike."""

import dataclasses

import numpy as np
from hypothesis import strategies as st

import numkv
from numkv import reference
from support.guarded import DESTINATION_VIEWS, INPUT_VIEWS, Twin, on_both
from support.values import (
    ACCURACY,
    FLOAT8S,
    FLOATS,
    INPUT_FLOATS,
    LARGEST,
    LAYOUTS,
    QUANTISED,
    QUANTISED_ACCURACY,
    assert_lse_close,
    assert_rows_close,
    assert_same_bits,
    normal,
    one_of,
    result_dtype,
    storage_shape,
)

PAIRS = [("float16", "int8"), ("int8", "bfloat16"), ("bfloat16", "float32"), ("int8", "int4"), ("int4", "float8_e5m2")]
FORMATS = [*FLOATS, *QUANTISED, *PAIRS]


def format_id(dtype):
    return "-".join(dtype) if isinstance(dtype, tuple) else dtype


def both(dtype):
    """The names of the keys' format and of the values'."""
    return tuple(np.dtype(each).name for each in (dtype if isinstance(dtype, tuple) else (dtype, dtype)))


@dataclasses.dataclass(frozen=True)
class CacheSpec:
    dtype: str | tuple[str, str] = "float32"
    block_size: int = 16
    num_kv_heads: int = 2
    head_dim: int = 32
    value_dim: int | None = None
    layout: str | None = "NHD"
    latent: bool = False
    storage: str = "allocated"  # Or "static", allocated with static scales; or the view that is wrapped.

    @property
    def dtypes(self):
        return both(self.dtype)

    @property
    def dims(self):
        return self.head_dim, self.value_dim or self.head_dim

    def build(self, memory, num_blocks):
        """Return a zeroed cache and its twin."""
        scales = {}
        if self.storage != "allocated":
            for name, dtype, largest in zip(
                ("k_scale", "v_scale"), self.dtypes, (3, 3 if self.latent else 4), strict=True
            ):
                if dtype in QUANTISED:
                    scales[name] = np.linspace(largest, 5, self.num_kv_heads, dtype=np.float32) / LARGEST[dtype]
        sizes = (num_blocks, self.block_size, self.num_kv_heads)

        if self.storage in ("allocated", "static"):
            options = {"dtype": self.dtype, "layout": self.layout, "value_dim": self.value_dim, "latent": self.latent}
            return Twin(
                memory.backend.allocate(*sizes, self.head_dim, **options, **scales),
                numkv.PagedCache.allocate(*sizes, self.head_dim, **options, **scales),
            )

        key, value = (
            memory.place(np.zeros(storage_shape(self.layout, *sizes, dim), dtype), self.storage)
            for dtype, dim in zip(self.dtypes, self.dims, strict=True)
        )
        value = key[..., : self.value_dim] if self.latent else value
        options = {"layout": self.layout, "num_kv_heads": self.num_kv_heads if self.layout == "NZ" else None, **scales}
        return Twin(
            numkv.PagedCache(key.device, value.device, **options), numkv.PagedCache(key.host, value.host, **options)
        )

    def random_rows(self, rng, count, dtype="float32"):
        return [normal(rng, (count, self.num_kv_heads, dim), dtype) for dim in self.dims]

    def write(self, memory, cache, key, value, slots):
        write_on_both(memory, memory.place(key), None if self.latent else memory.place(value), cache, slots)


def write_on_both(memory, key, value, cache, slots, pad_slot=None):
    """Write to a cache and its twin. Where a back end may choose its bytes, check them and let the twin take them."""
    assert on_both("write_kv", key, value, cache, slots, pad_slot=pad_slot)[0] is None
    slots = np.asarray(getattr(slots, "slot_mapping", getattr(slots, "host", slots)), np.int64)
    kept = slots != pad_slot
    for side, rows in enumerate([key] if value is None else [key, value]):
        storage, twin = cache.device._storage[side], cache.host._storage[side]
        # A converted NaN may be any NaN: a GPU makes them all one, where NumPy keeps their signs and payloads.
        if twin.format.name in FLOAT8S or (twin.format.name in FLOATS and rows.host.dtype != twin.array.dtype):
            stored = memory.backend.get(storage.array)
            with np.errstate(invalid="ignore"):
                np.copyto(twin.array, stored, where=np.isnan(stored) & np.isnan(twin.array))
        elif twin.format.name == "int4" and twin.dynamic is not None:  # A code may lie on a rounding edge.
            expected = read_all(cache.host)[side]
            twin.array[...], twin.dynamic[...] = map(memory.backend.get, (storage.array, storage.dynamic))
            _assert_encoded_as_well(read_all(cache.host)[side], expected, slots[kept], rows.host[kept])


def read_all(cache):
    return reference.read_kv(cache, np.arange(cache.num_blocks * cache.block_size))


def _assert_encoded_as_well(actual, expected, slots, rows):
    np.testing.assert_array_equal(np.delete(actual, slots, axis=0), np.delete(expected, slots, axis=0))
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    rows = np.where(np.isnan(expected[slots]), np.nan, rows.astype(np.float64))
    error, expected_error, norm = (
        np.sqrt(np.nansum(each**2, axis=-1)) for each in (actual[slots] - rows, expected[slots] - rows, rows)
    )
    # The last bit of a bfloat16 step or zero moves a row this far; int4's own error is ten times as much.
    assert (error <= expected_error + 2**-7 * norm).all()


def filled_cache(memory, rng, spec, num_blocks):
    cache = spec.build(memory, num_blocks)
    num_slots = num_blocks * spec.block_size
    spec.write(memory, cache, *spec.random_rows(rng, num_slots), np.arange(num_slots))
    return cache


def round_trip(backend, rows, **options):
    """Write rows `[T, G, D]` as both keys and values, and return the keys that are read back."""
    cache = backend.allocate(len(rows), 1, *rows.shape[1:], **options)
    slots = np.arange(len(rows))
    numkv.write_kv(backend.put(rows), backend.put(rows), cache, slots)
    key, value = map(backend.get, numkv.read_kv(cache, slots))
    assert_same_bits(key, value)
    return key


def head_dims(backend):
    return st.sampled_from(backend.size([32, 64, 128, 16, 48, 80, 256], [32, 64, 16])) | st.integers(
        1, backend.size(100, 40)
    )


@st.composite
def cache_specs(draw, backend, dtype):
    allocated = one_of("allocated", "static")
    storage = draw(allocated if "int4" in both(dtype) else allocated | st.sampled_from(DESTINATION_VIEWS))
    layout = draw(st.sampled_from([*LAYOUTS, None] if storage in ("allocated", "static") else LAYOUTS))
    dims = head_dims(backend).map(lambda dim: -(-dim // 16) * 16) if layout == "NZ" else head_dims(backend)
    head_dim = draw(dims)
    # Wrapped NZ arrays have no axis along which to slice each head's leading channels.
    may_be_latent = isinstance(dtype, str) and (layout != "NZ" or storage in ("allocated", "static"))
    latent = may_be_latent and draw(one_of(False, False, False, True))
    return CacheSpec(
        dtype=dtype,
        block_size=draw(one_of(16, 1, 32, 64) | st.integers(1, 64)),
        num_kv_heads=draw(st.integers(1, backend.size(3, 2))),
        head_dim=head_dim,
        value_dim=min(draw(dims), head_dim) if latent else draw(st.none() | dims),
        layout=layout,
        latent=latent,
        storage=storage,
    )


def build_sequences(memory, rng, spec, sequences, query_lens):
    """Scatter each sequence's (key, value) over a cache that is otherwise NaN. Return the cache and the Batch."""
    seq_lens = [len(key) for key, _ in sequences]
    counts = [-(-length // spec.block_size) for length in seq_lens]
    num_blocks = sum(counts) + 2
    free = iter(rng.permutation(num_blocks))
    tables = rng.choice([-1, 0, num_blocks, 2**40], (len(sequences), max(counts, default=0) + 1))
    rows = [np.full((num_blocks * spec.block_size, spec.num_kv_heads, dim), np.nan, np.float32) for dim in spec.dims]
    for table, count, (key, value) in zip(tables, counts, sequences, strict=True):
        table[:count] = [next(free) for _ in range(count)]
        entries, offsets = np.divmod(np.arange(len(key)), spec.block_size)
        slots = table[entries] * spec.block_size + offsets
        rows[0][slots], rows[1][slots] = key, value

    cache = spec.build(memory, num_blocks)
    spec.write(memory, cache, *rows, np.arange(num_blocks * spec.block_size))
    return cache, numkv.Batch(tables, seq_lens, query_lens, block_size=spec.block_size)


def random_sequences(rng, spec, seq_lens, query_lens, sliding_window=None):
    """Return unit-normal keys and values, which are NaN before every query's window."""
    sequences = [spec.random_rows(rng, length) for length in seq_lens]
    if sliding_window is not None:
        for (key, value), count in zip(sequences, query_lens, strict=True):
            unseen = max(len(key) - count - sliding_window + 1, 0)
            key[:unseen] = value[:unseen] = np.nan
    return sequences


def random_step(memory, rng, spec, seq_lens, query_lens, *, group=2, dtype="float32", view="contiguous", window=None):
    """Return the query, cache and Batch of a step over unit-normal data."""
    sequences = random_sequences(rng, spec, seq_lens, query_lens, window)
    cache, batch = build_sequences(memory, rng, spec, sequences, query_lens)
    query = normal(rng, (sum(query_lens), group * spec.num_kv_heads, spec.head_dim), dtype)
    return memory.place(query, view), cache, batch


def draw_options(draw, memory, rng, head_dim, scores_shape, longest):
    """Draw any set of the attention options. Heads are axis 1 of `scores_shape`, to which a mask broadcasts."""

    def per_head(values):
        return memory.place(values.astype(draw(st.sampled_from(INPUT_FLOATS))), draw(st.sampled_from(INPUT_VIEWS)))

    def mask():
        shape = [size if draw(one_of(True, True, False)) else 1 for size in scores_shape]
        shape = shape[draw(st.integers(0, len(shape) - 1)) :]
        visible = rng.random(shape) < draw(one_of(0.7, 0.2))
        dtype = draw(one_of("bool", "bool", *INPUT_FLOATS))
        values = visible if dtype == "bool" else np.where(visible, normal(rng, shape), -np.inf).astype(dtype)
        return memory.place(values, draw(st.sampled_from(INPUT_VIEWS)))

    makers = {
        "scale": lambda: draw(one_of(0.5, 1.5, -1.0, 0.0)) * head_dim**-0.5,
        "causal": lambda: False,
        "sliding_window": lambda: draw(st.integers(1, longest + 1)),
        "softcap": lambda: draw(one_of(0.5, 2, 50.0)),
        "alibi_slopes": lambda: per_head(rng.uniform(0, 0.1, scores_shape[1])),
        "sinks": lambda: per_head(rng.uniform(-2, 4, scores_shape[1])),
        "mask": mask,
    }
    return {name: make() for name, make in makers.items() if draw(one_of(False, False, True))}


def draw_step(draw, memory, rng, dtype):
    """Draw a mix of prefill, decode and idle sequences. Return the query, cache, Batch and options."""
    size = memory.backend.size
    spec = draw(cache_specs(memory.backend, dtype))
    seq_lens = draw(st.lists(st.integers(0, 20) | st.integers(0, size(400, 40)), min_size=1, max_size=size(4, 2)))
    query_lens = [draw(one_of(1, min(length, size(150, 20))) | st.integers(0, size(40, 6))) for length in seq_lens]
    group = draw(st.integers(1, 9))
    scores_shape = (sum(query_lens), group * spec.num_kv_heads, max(seq_lens))
    options = draw_options(draw, memory, rng, spec.head_dim, scores_shape, max(seq_lens))
    step = random_step(
        memory,
        rng,
        spec,
        seq_lens,
        query_lens,
        group=group,
        dtype=draw(st.sampled_from(INPUT_FLOATS)),
        view=draw(st.sampled_from(INPUT_VIEWS)),
        window=options.get("sliding_window"),
    )
    return *step, options


def accuracy(query, cache):
    quantised = any(name in QUANTISED for name in both(cache.host.dtype))
    return QUANTISED_ACCURACY if quantised else ACCURACY[query.host.dtype.name]


def largest_visible_norms(value, num_queries, num_heads, options, mask):
    """Return `[S, H]`: the norm of the largest of the values `[L, G, Dv]` that each row sees."""
    length, num_kv_heads, _ = value.shape
    distances = np.arange(length - num_queries, length)[:, None, None] - np.arange(length)
    visible = (distances >= 0) | (not options.get("causal", True))
    visible &= distances < options.get("sliding_window", np.inf)
    if mask is not None:
        visible = visible & (mask if mask.dtype == bool else mask > -np.inf)[..., :length]
    norms = np.linalg.norm(value.astype(np.float64), axis=-1).T.repeat(num_heads // num_kv_heads, axis=0)
    return np.where(visible, norms, 0).max(axis=-1, initial=0)


def check_paged_attention(memory, query, cache, batch, out=None, **options):
    """Compare the output and lse with the reference's, and see that nothing else was written."""
    results, (expected, expected_lse) = on_both(
        "paged_attention", query, cache, batch, out=out, return_lse=True, **options
    )
    result, lse = map(memory.backend.get, results)
    assert result.dtype == result_dtype(query.host.dtype)

    norms = None
    if min(cache.host.head_dim, cache.host.value_dim) < 32:  # So short a row can cancel to nearly nothing.
        norms = _paged_visible_norms(cache.host, batch, expected_lse.shape, options)
    assert_rows_close(result, expected, accuracy(query, cache), norms)
    assert_lse_close(lse, expected_lse, accuracy(query, cache))
    if out is not None:
        assert results[0] is out.device
        out.accept()
    memory.assert_equals_twins()


def _paged_visible_norms(cache, batch, shape, options):
    norms = np.zeros(shape)
    mask = np.broadcast_to(options["mask"].host, (*shape, batch.max_seq_len)) if "mask" in options else None
    for seq, (table, length) in enumerate(zip(batch.block_tables, batch.seq_lens, strict=True)):
        tokens = slice(*batch.cu_seqlens_q[seq : seq + 2])
        entries, offsets = np.divmod(np.arange(length), cache.block_size)
        _, value = reference.read_kv(cache, table[entries] * cache.block_size + offsets)
        seq_mask = None if mask is None else mask[tokens]
        norms[tokens] = largest_visible_norms(value, batch.query_lens[seq], shape[1], options, seq_mask)
    return norms


def ramp(length, spec):
    """Return keys and values with v[j] = j. With a query of zeros, the output is the mean visible position."""
    key, value = (np.ones((length, spec.num_kv_heads, dim), np.float32) for dim in spec.dims)
    return key, value * np.arange(length, dtype=np.float32)[:, None, None]


def assert_cache_equals_twin(memory, cache):
    """Every slot reads back as the reference says, and no byte around a wrapped array has changed."""
    slots = np.arange(cache.host.num_blocks * cache.host.block_size)
    results, expected_halves = on_both("read_kv", cache, slots)
    for side, (rows, expected, name) in enumerate(zip(results, expected_halves, both(cache.host.dtype), strict=True)):
        rows = memory.backend.get(rows)
        assert (rows.shape, rows.dtype) == (expected.shape, "float32" if name in QUANTISED else name)
        if name == "int4":  # Undoing a rotation rounds each channel in proportion to the largest in its group.
            largest = np.abs(np.nan_to_num(expected_halves[0 if cache.host.latent else side])).max(-1, keepdims=True)
            np.testing.assert_array_equal(np.isnan(rows), np.isnan(expected))
            assert not (np.abs(rows - expected) > 1e-6 * largest).any()
        else:
            np.testing.assert_allclose(rows.astype(np.float64), expected, rtol=3e-7 if name in QUANTISED else 0)
    memory.assert_equals_twins()

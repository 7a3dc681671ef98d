"""Test data, the property runner, and the promised accuracy."""

import functools
import inspect
import zlib

import hypothesis
import ml_dtypes
import numpy as np
from hypothesis import strategies as st

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = ["float32", "float16", "bfloat16"]
INPUT_FLOATS = [*FLOATS, "float64"]
FLOAT8S = ["float8_e4m3fn", "float8_e5m2"]
LARGEST = {"int8": 127, "float8_e4m3fn": 448, "float8_e5m2": 57344, "int4": 7}  # Of each quantised format.
QUANTISED = list(LARGEST)
INDEX_DTYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
LAYOUTS = ["NHD", "HND", "NZ"]

# A row's relative L2 error, by the query's dtype. Lse and mass are allowed ten times as much.
ACCURACY = {"float64": 2e-5, "float32": 2e-5, "float16": 1e-3, "bfloat16": 8e-3}
QUANTISED_ACCURACY = 8e-3

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
ROPE_SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "legacy key": {"type": "linear", "factor": 2.5},
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 256,
    },
    "yarn": YARN,
    "yarn betas": {**YARN, "beta_fast": 16.0, "beta_slow": 2.0, "truncate": False},
    "yarn attention factor": {**YARN, "attention_factor": 1.25},
    "yarn mscale": {**YARN, "mscale": 1.0, "mscale_all_dim": 0.707},
}

rngs = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def property_test(test):
    """Run `test(backend, draw, ...)` on as many Hypothesis examples as the back end can afford."""

    @functools.wraps(test)
    def run(*instance, backend, **parameters):
        # Seeded by name and parameters, so that runs repeat and each parameter meets other examples.
        @hypothesis.seed(zlib.crc32(f"{test.__qualname__}{parameters}".encode()))
        @hypothesis.settings(
            max_examples=backend.examples,
            deadline=None,
            database=None,
            phases=[hypothesis.Phase.generate],  # Shrinking one failure here takes minutes.
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(st.data())
        def run_example(data):
            test(*instance, backend, data.draw, **parameters)

        run_example()

    signature = inspect.signature(test)
    run.__signature__ = signature.replace(parameters=[p for p in signature.parameters.values() if p.name != "draw"])
    return run


def one_of(*choices):
    return st.sampled_from(choices)


def normal(rng, shape, dtype="float32"):
    """Unit-normal values. Even in float64 they fit float32, so that narrowing them rounds only once."""
    return rng.standard_normal(shape, np.float32).astype(dtype)


def random_bits(rng, shape, dtype):
    """Any bit pattern, NaNs with payloads and subnormals included."""
    return rng.integers(0, 256, (*shape, np.dtype(dtype).itemsize), np.uint8).view(dtype)[..., 0]


def draw_indices(draw, memory, values):
    """Return `values` as a list, a tuple, or an array of a dtype that holds them, on the host or the device."""
    values = np.asarray(values, np.int64)
    form = draw(one_of("list", "tuple", "host", "device"))
    if form in ("list", "tuple"):
        return values.tolist() if form == "list" else tuple(values.tolist())
    dtype = draw(st.sampled_from([name for name in INDEX_DTYPES if values.astype(name).tolist() == values.tolist()]))
    placed = memory.place(values.astype(dtype), draw(one_of("contiguous", "stepped", "flipped", "read-only")))
    return placed if form == "device" else placed.host


def storage_shape(layout, num_blocks, block_size, num_kv_heads, dim):
    return {
        "NHD": (num_blocks, block_size, num_kv_heads, dim),
        "HND": (num_blocks, num_kv_heads, block_size, dim),
        "NZ": (num_blocks, num_kv_heads * dim // 16, block_size, 16),
    }[layout]


def result_dtype(dtype):
    return np.dtype("float32" if dtype == np.float64 else dtype)


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()


def assert_rows_close(actual, expected, tolerance, norms=None):
    """Each row's L2 error is within `tolerance` of its norm, or of `norms`. A row of zeros must be exact."""
    assert actual.shape == expected.shape
    own_norms = np.linalg.norm(expected, axis=-1)
    underflow = float(ml_dtypes.finfo(actual.dtype).smallest_subnormal) * actual.shape[-1] ** 0.5
    allowed = np.where(own_norms == 0, 0, tolerance * (own_norms if norms is None else norms) + underflow)
    errors = np.linalg.norm(actual.astype(np.float64) - expected, axis=-1)
    wrong = ~(errors <= allowed)
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.size} rows are wrong; row {np.argwhere(wrong)[0]} is off by "
        f"{errors[wrong][0]:.3g} where {allowed[wrong][0]:.3g} is allowed"
    )


def assert_lse_close(actual, expected, tolerance):
    assert (actual.shape, actual.dtype) == (expected.shape, np.float32)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=10 * tolerance, equal_nan=False)

import pickle
import subprocess
import sys

import numpy as np
import pytest

import numkv

BASES = {
    "NumKVError": [Exception],
    "InvalidArgumentError": [numkv.NumKVError, ValueError],
    "ShapeError": [numkv.InvalidArgumentError],
    "DTypeError": [numkv.InvalidArgumentError, TypeError],
    "BoundsError": [numkv.InvalidArgumentError, IndexError],
    "OverlapError": [numkv.InvalidArgumentError],
    "DeviceError": [numkv.InvalidArgumentError],
    "OutOfBlocksError": [numkv.NumKVError],
    "BackendUnavailableError": [numkv.NumKVError],
    "OutOfMemoryError": [numkv.NumKVError, MemoryError],
    "FormatError": [numkv.NumKVError],
}


def write(slots, key_shape=(4, 2, 8), key_dtype=np.float16):
    key_cache, value_cache = np.zeros((2, 256, 16, 2, 8), np.float16)
    numkv.reshape_and_cache(
        np.ones(key_shape, key_dtype), np.ones((4, 2, 8), np.float16), key_cache, value_cache, slots
    )


@pytest.mark.parametrize("name", BASES)
def test_hierarchy(name):
    assert list(getattr(numkv, name).__bases__) == BASES[name]


@pytest.mark.parametrize("name", BASES)
def test_errors_survive_pickling(name):
    kind = getattr(numkv, name)
    if issubclass(kind, numkv.InvalidArgumentError):
        error = kind("slots", "slots[0] is -1")
    else:
        error = kind(5, 3) if kind is numkv.OutOfBlocksError else kind("what went wrong")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (kind, str(error), vars(error))


def test_out_of_blocks_gives_both_counts():
    error = numkv.OutOfBlocksError(5, 3)
    assert (error.needed, error.available) == (5, 3)
    assert "5" in str(error)
    assert "3" in str(error)


def test_a_bounds_message_gives_the_element_its_value_and_what_was_allowed():
    with pytest.raises(numkv.BoundsError) as caught:
        write([0, 1, 2, 4096])
    assert str(caught.value) == "slot_mapping[3] is 4096, but the cache has slots 0 to 4095"
    assert caught.value.arg == "slot_mapping"
    assert "4096" in caught.value.reason


@pytest.mark.parametrize(
    ("call", "fragments"),
    [
        pytest.param(lambda: write([0, 77, 2, 77]), ["slot_mapping[", "77"], id="repeat"),
        pytest.param(lambda: write([0, -5, 2, 3]), ["slot_mapping[1]", "-5", "4095"], id="negative"),
        pytest.param(lambda: write([0, 1, 2**70, 3]), ["slot_mapping[2]", str(2**70)], id="beyond 64 bits"),
        pytest.param(
            lambda: write(np.uint64([0, 1, 2, 2**64 - 1])), ["slot_mapping[3]", str(2**64 - 1)], id="unsigned"
        ),
        pytest.param(lambda: write(np.zeros(4)), ["slot_mapping", "float64", "integer"], id="float indices"),
        pytest.param(lambda: write([0, 1, 2, 3], key_shape=(4, 2, 9)), ["key", "9", "8"], id="shape"),
        pytest.param(lambda: write([0, 1, 2, 3], key_dtype=np.float32), ["key", "float32", "float16"], id="dtype"),
        pytest.param(
            lambda: numkv.Batch([[1, 2], [3, -4]], [1, 5], block_size=4), ["block_tables[1", "-4"], id="table"
        ),
        pytest.param(lambda: numkv.PagedCache.allocate(1, 1, 1, 16, layout="DHN"), ["DHN", "NHD", "NZ"], id="layout"),
        pytest.param(lambda: numkv.rope_tables(8, 8, scaling={"rope_type": "axial"}), ["axial", "yarn"], id="rope"),
    ],
)
def test_messages_name_what_is_wrong(call, fragments):
    with pytest.raises(numkv.InvalidArgumentError) as caught:
        call()
    assert [fragment for fragment in fragments if fragment not in str(caught.value)] == [], caught.value


def test_checks_survive_optimised_python():
    program = """
import numpy as np, numkv
try:
    numkv.reshape_and_cache(*np.ones((2, 1, 1, 4)), *np.zeros((2, 2, 2, 1, 4)), [4])
except numkv.BoundsError as error:
    print(error.arg)
"""
    finished = subprocess.run([sys.executable, "-O", "-c", program], capture_output=True, text=True, check=True)
    assert finished.stdout.strip() == "slot_mapping"

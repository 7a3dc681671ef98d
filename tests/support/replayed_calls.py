"""Valid calls of each operation that is replayed, on arrays that can be moved and made to overlap."""

import numpy as np

import numkv
from numkv.ops.checked import ABSENT, _carried

ARENA = 2**14


def forget():
    ABSENT._memo.clear()
    _carried.clear()


class Arena:
    """Arrays at chosen places of one buffer, so that they can be made to overlap."""

    def __init__(self):
        self.floats = np.random.default_rng(0).standard_normal(ARENA).astype(np.float32)

    def array(self, at, *shape):
        return self.floats[at : at + np.prod(shape)].reshape(shape)

    def slots(self, at, values, dtype=np.int64):
        slots = self.floats[at:].view(dtype)[: len(values)]
        slots[:] = values
        return slots

    def moved(self, array, at):
        return np.ndarray(array.shape, array.dtype, self.floats, 4 * at, array.strides)

    def place_of(self, array):
        return (array.ctypes.data - self.floats.ctypes.data) // 4


def scatter_call(arena):
    tokens = {"key": arena.array(0, 3, 2, 8), "value": arena.array(1000, 3, 2, 8)}
    caches = {"key_cache": arena.array(2000, 4, 4, 2, 8), "value_cache": arena.array(3000, 4, 4, 2, 8)}
    return numkv.reshape_and_cache, tokens | caches | {"slot_mapping": arena.slots(4000, [5, 0, 15])}


def padded_scatter_call(arena):
    function, arguments = scatter_call(arena)
    return function, arguments | {"slot_mapping": arena.slots(4000, [5, -1, 15], np.int32), "pad_slot": -1}


def update_call(arena):
    caches = {"k_cache": arena.array(2000, 2, 2, 8, 8), "v_cache": arena.array(3000, 2, 2, 8, 8)}
    tokens = {"new_k": arena.array(0, 2, 2, 2, 8), "new_v": arena.array(1000, 2, 2, 2, 8)}
    return numkv.kv_cache_update, caches | tokens | {"position": 1}


def wrapped(arena, at=2000, blocks=4, block_size=4):
    return numkv.PagedCache(*(arena.array(first, blocks, block_size, 2, 8) for first in (at, at + 1000)))


def step():
    return numkv.Batch([[3, 0], [1]], [6, 2], [2, 1], block_size=4)


def write_call(arena):
    tokens = {"key": arena.array(0, 3, 2, 8), "value": arena.array(1000, 3, 2, 8)}
    return numkv.write_kv, tokens | {"cache": wrapped(arena), "slots": step()}


def slot_write_call(arena):
    function, arguments = write_call(arena)
    return function, arguments | {"slots": arena.slots(4000, [5, 0, 15])}


def attention_call(arena):
    arrays = {"query": arena.array(0, 3, 4, 8), "out": arena.array(1000, 3, 4, 8)}
    return numkv.paged_attention, arrays | {"cache": wrapped(arena), "batch": step(), "sliding_window": 1, "scale": 1.0}


def allocating_attention_call(arena):
    function, arguments = attention_call(arena)
    return function, arguments | {"out": None}


def dense_attention_call(arena):
    arrays = {"query": arena.array(0, 2, 4, 1, 8), "out": arena.array(1000, 2, 4, 1, 8), "seq_lens": None}
    return numkv.attention, arrays | {
        "k_cache": arena.array(2000, 2, 2, 8, 8),
        "v_cache": arena.array(3000, 2, 2, 8, 8),
    }


def rope_call(arena):
    tables = {"cos": arena.array(2000, 16, 3), "sin": arena.array(3000, 16, 3)}
    arrays = {"x": arena.array(0, 3, 2, 8), "out": arena.array(1000, 3, 2, 8)}
    return numkv.apply_rope, tables | arrays | {"positions": arena.slots(4000, [5, 5, 15]), "interleaved": True}


def in_place_rope_call(arena):
    function, arguments = rope_call(arena)
    return function, arguments | {"out": arguments["x"]}


def allocating_rope_call(arena):
    function, arguments = rope_call(arena)
    return function, arguments | {"out": None}


CALLS = [scatter_call, padded_scatter_call, update_call, write_call, slot_write_call, attention_call]

CALLS += [allocating_attention_call]
CPU_CALLS = [*CALLS, dense_attention_call, rope_call, in_place_rope_call, allocating_rope_call]

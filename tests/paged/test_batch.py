import numpy as np
import pytest
from hypothesis import strategies as st
from support.guarded import Memory, on_device
from support.values import (
    draw_indices,
    one_of,
    property_test,
    rngs,
)

import numkv

ARRAYS = ["block_tables", "seq_lens", "query_lens", "slot_mapping", "positions", "cu_seqlens_q"]


def test_a_step_of_prefill_idle_and_decode():
    batch = numkv.Batch([[7, 2], [], [5, 0, 3]], [6, 0, 9], [3, 0, 1], block_size=4)
    assert batch.seq_lens.tolist() == [6, 0, 9]
    assert batch.query_lens.tolist() == [3, 0, 1]
    assert batch.positions.tolist() == [3, 4, 5, 8]
    assert batch.slot_mapping.tolist() == [31, 8, 9, 12]
    assert batch.cu_seqlens_q.tolist() == [0, 3, 3, 4]
    assert (batch.max_query_len, batch.max_seq_len, batch.block_size) == (3, 9, 4)
    assert batch.block_tables.shape == (3, 3)
    assert batch.block_tables[2].tolist() == [5, 0, 3]
    assert {getattr(batch, name).dtype for name in ARRAYS} == {np.dtype(np.int64)}


@property_test
def test_attributes_follow_from_tables_and_lengths(backend, draw):
    memory, rng = Memory(backend), draw(rngs)
    block_size = draw(st.integers(1, 64))
    seq_lens = draw(st.lists(st.integers(0, 200), min_size=1, max_size=5))
    query_lens = [draw(st.integers(0, length)) for length in seq_lens]
    counts = [-(-length // block_size) for length in seq_lens]
    tables = rng.integers(0, draw(one_of(100, 2**31)), (len(seq_lens), max(counts) + draw(st.integers(0, 2))))
    if draw(st.booleans()):
        given_tables = [table[:count].tolist() for table, count in zip(tables, counts, strict=True)]
    else:
        given_tables = draw_indices(draw, memory, tables)
    lengths = [draw_indices(draw, memory, values) for values in (seq_lens, query_lens)]

    batch = on_device("Batch", given_tables, *lengths, block_size=block_size)

    tokens = [(seq, p) for seq, length in enumerate(seq_lens) for p in range(length - query_lens[seq], length)]
    assert batch.positions.tolist() == [p for _, p in tokens]
    assert batch.slot_mapping.tolist() == [
        tables[seq, p // block_size] * block_size + p % block_size for seq, p in tokens
    ]
    assert batch.cu_seqlens_q.tolist() == [0, *np.cumsum(query_lens)]
    assert (batch.max_query_len, batch.max_seq_len) == (max(query_lens), max(seq_lens))
    for seq, count in enumerate(counts):
        assert batch.block_tables[seq, :count].tolist() == tables[seq, :count].tolist()
    memory.assert_equals_twins()


def test_query_lens_default_to_one_token_each():
    batch = numkv.Batch([[1], [0]], [4, 2], block_size=4)
    assert (batch.query_lens.tolist(), batch.slot_mapping.tolist()) == ([1, 1], [7, 1])


def test_tables_may_be_arrays_of_unequal_length():
    batch = numkv.Batch([np.int32([4, 1]), np.uint8([2])], [5, 2], block_size=4)
    assert batch.slot_mapping.tolist() == [4, 9]


def test_with_more_queries_than_keys_positions_start_negative():
    assert numkv.Batch([[0]], [2], [4], block_size=4).positions.tolist() == [-2, -1, 0, 1]


@pytest.mark.parametrize("tables", [[], np.zeros((0, 3), np.int32)], ids=["list", "array"])
def test_no_sequences(tables):
    batch = numkv.Batch(tables, [], block_size=4)
    assert (batch.max_query_len, batch.max_seq_len, batch.cu_seqlens_q.tolist()) == (0, 0, [0])
    assert batch.slot_mapping.shape == batch.positions.shape == (0,)


@pytest.mark.parametrize("padding", [0, -1, 999, 2**63 - 1, -(2**63)])
def test_unused_table_entries_may_hold_anything(padding):
    assert numkv.Batch([[2, padding, padding]], [3], block_size=4).slot_mapping.tolist() == [10]


def test_padding_may_be_minus_one_in_an_unsigned_table():
    assert numkv.Batch(np.uint64([[2, 2**64 - 1]]), [3], block_size=4).slot_mapping.tolist() == [10]


def test_a_length_that_reaches_the_padding_is_refused():
    with pytest.raises(numkv.BoundsError):
        numkv.Batch([[2, -1, -1]], [5], block_size=4)


def test_slots_are_64_bit_whatever_the_table_dtype():
    batch = numkv.Batch(np.int32([[2**31 - 1]]), np.int8([100]), block_size=128)
    assert batch.slot_mapping.tolist() == [(2**31 - 1) * 128 + 99]


def test_arguments_are_copied_and_stay_writable():
    arguments = [np.int64([[3, 1]]), np.int64([6]), np.int64([2])]
    batch = numkv.Batch(*arguments, block_size=4)
    for array in arguments:
        array[...] = -9
    assert [getattr(batch, name).tolist() for name in ARRAYS] == [[[3, 1]], [6], [2], [4, 5], [4, 5], [0, 2]]


@pytest.mark.parametrize("name", ARRAYS)
def test_arrays_are_read_only(name):
    with pytest.raises(ValueError, match="read-only"):
        getattr(numkv.Batch([[0]], [2], block_size=4), name)[...] = 1


@pytest.mark.parametrize("name", [*ARRAYS, "max_query_len", "max_seq_len", "block_size"])
def test_attributes_cannot_be_replaced(name):
    with pytest.raises(AttributeError):
        setattr(numkv.Batch([[0]], [2], block_size=4), name, 1)

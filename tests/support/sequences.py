"""A stand-in for a model, whose keys and values tell which tokens they came from, and a cache's invariants."""

import collections
import contextlib
import inspect
import os
import sys
import zlib
from unittest import mock

import numpy as np

import numkv
from numkv.dispatch import backends
from numkv.sequences import display
from numkv.sequences.moving import rewrite

LAYERS, KV_HEADS, HEADS, DIM, BLOCK = 2, 2, 4, 16, 4
FORMATS = {
    "float32": {"dtype": "float32"},
    "float16": {"dtype": "float16", "value_dim": 5},
    "bfloat16": {"dtype": "bfloat16"},
    "e4m3": {"dtype": "float8_e4m3fn"},
    "e5m2": {"dtype": "float8_e5m2"},
    "int8": {"dtype": "int8"},
    "int4": {"dtype": "int4"},
    "pair": {"dtype": ("int8", "int4"), "value_dim": 40},
    "latent": {"dtype": "float16", "latent": True, "value_dim": 8},
    "latent int4": {"dtype": "int4", "latent": True, "value_dim": 8},
}
_TABLE = np.random.default_rng(0).standard_normal((4093, 64), np.float32)


class Halves:
    """Keeps every other older token, starting elsewhere in each layer and head, and logs what it was shown."""

    def __init__(self, window=2):
        self.window, self.calls = window, []

    def indices(self, layer, length):
        older = length - self.window
        return [[*range((layer + head) % 2, older - older % 2, 2), *range(older, length)] for head in range(KV_HEADS)]

    def select(self, query, key, context):
        self.calls.append((query, key, context))
        return self.indices(context.layer, len(key))


def make_cache(num_blocks=16, **options):
    return numkv.KVCache(
        LAYERS, KV_HEADS, DIM, num_blocks=num_blocks, **{"block_size": BLOCK, "dtype": "float32"} | options
    )


def marks(tokens, salt=None):
    """For each token, a number that depends on the salt and on every token up to it."""
    mark, result = zlib.crc32(repr(salt).encode()), []
    for token in tokens:
        mark = zlib.crc32(b"%d," % token, mark)
        result.append(mark)
    return result


def kept(marked, indices):
    """The marks `[layers, n, G]` that `keep(indices)` leaves of marks `[T]` or `[layers, T, G]`."""
    marked = np.array(marked, np.int64)
    indices = np.array(indices, np.int64).transpose(0, 2, 1)
    return marked[indices] if marked.ndim == 1 else np.take_along_axis(marked, indices, axis=1)


def rows(marked, layer, kind, heads=KV_HEADS, dim=DIM):
    """`[T, heads, dim]` from marks `[T]` or `[T, heads]`."""
    marked = np.array(marked, np.int64)
    at = (marked if marked.ndim == 2 else marked[:, None]) + 7 * np.arange(heads) + 101 * layer
    return _TABLE[(at + 1009 * "qkv".index(kind)) % len(_TABLE), :dim]


def inputs(kv, marked, layer):
    first = kv._manager.memory.caches[0].exact
    value = None if first.latent else rows(marked, layer, "v", dim=first.value_dim)
    return rows(marked, layer, "q", HEADS), rows(marked, layer, "k"), value


def stored(kv, marked, layer):
    """What `read` must give for these marks: their rows, after one trip through the cache's format."""
    first = kv._manager.memory.caches[0].exact
    options = {"dtype": first.dtype, "value_dim": first.value_dim, "latent": first.latent, "device": "cpu"}
    cache, slots = numkv.PagedCache.allocate(len(marked), 1, KV_HEADS, DIM, **options), np.arange(len(marked))
    value = None if first.latent else rows(marked, layer, "v", dim=first.value_dim)
    numkv.write_kv(rows(marked, layer, "k"), value, cache, slots)
    return numkv.read_kv(cache, slots)


def on_host(array):
    return array if isinstance(array, np.ndarray) else array.copy_to_host()


def dense_attention(query, key, value, **options):
    cache = numkv.PagedCache(on_host(key).astype(np.float32)[None], on_host(value).astype(np.float32)[None])
    return numkv.reference.paged_attention(
        query, cache, numkv.Batch([[0]], [len(key)], [len(query)], block_size=len(key)), **options
    )


def attend(kv, step, layer, marked, **options):
    put = backends[kv.device].from_host
    arrays = (None if array is None else put(np.ascontiguousarray(array)) for array in inputs(kv, marked, layer))
    return step.attend(layer, *arrays, **options)


def advance(kv, histories, salt=None, **options):
    """Step each sequence up to the end of its list of all its tokens. Returns each layer's output."""
    starts = {seq: kv.length(seq) for seq in histories}
    marked = [mark for seq, tokens in histories.items() for mark in marks(tokens, salt)[starts[seq] :]]
    with kv.step({seq: tokens[starts[seq] :] for seq, tokens in histories.items()}) as step:
        return [attend(kv, step, layer, marked, **options) for layer in range(LAYERS)]


def start(kv, seq, prompt, salt=None, **options):
    hit = kv.add(seq, prompt, salt)
    advance(kv, {seq: prompt}, salt, **options)
    return hit


def hit_of(kv, prompt, salt=None):
    hit = kv.add("probe", prompt, salt)
    assert_holds(kv, "probe", marks(prompt, salt)[hit - kv.held("probe") : hit])
    kv.free("probe")
    return hit


def assert_holds(kv, seq, marked):
    """`marked` is `[T]`, or `[layers, T, G]` after compaction."""
    for layer in range(LAYERS):
        expected = stored(kv, marked[layer] if np.ndim(marked) == 3 else marked, layer)
        for actual, wanted in zip(map(on_host, kv.read(seq, layer)), expected, strict=True):
            assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
            assert actual.tobytes() == wanted.tobytes()


def states_of(kv, record):
    """The bytes of a sequence's current and previous state."""
    manager = kv._manager
    return [
        on_host(array).tobytes()
        for place in manager.pool.classes[-1].places[record.recurrence.blocks].tolist()
        for layer in manager.layout.state_starts
        for array in manager.memory.state(layer, place).values()
    ]


def read_all(kv, seq, layer):
    if len({len(each) for each in kv.positions(seq, layer)}) == 1:
        return kv.read(seq, layer)
    return [array for head in range(len(kv.positions(seq, layer))) for array in kv.read(seq, layer, head=head)]


def snapshot(kv):
    """All that a caller can see of the live sequences."""
    free = kv.free_blocks
    return free, {
        seq: (
            record._replace(
                holdings=[[holding[1:] for holding in own] for own in record.holdings],
                positions=record.positions
                and {at: [each.tolist() for each in own] for at, own in record.positions.items()},
                turn=record.turn
                and (record.turn.start, {at: each.tolist() for at, each in record.turn.angles.items()}),
                recurrence=record.recurrence.previous_length,
                queries=[queries.tobytes() for queries in record.queries],
            ),
            [on_host(array).tobytes() for layer in kv._manager.memory.caches for array in read_all(kv, seq, layer)],
            states_of(kv, record),
        )
        for seq, record in kv._manager.records.items()
    }


@contextlib.contextmanager
def interrupted(at, opcodes=()):
    """Raise KeyboardInterrupt at the `at`-th line that numkv.sequences runs. Yields the places that it has passed.

    In the files named by `opcodes`, every bytecode counts.
    """
    visited, folder = [], os.path.dirname(numkv.sequences.__file__)

    def on_event(frame, event, _):
        if event == ("opcode" if frame.f_trace_opcodes else "line"):
            visited.append((frame.f_code, frame.f_lasti))
            if len(visited) == at:
                raise KeyboardInterrupt
        return on_event

    def on_call(frame, *_):
        # An error in a generator that is being closed is only printed, and interrupts nothing.
        if frame.f_code.co_filename.startswith(folder) and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            frame.f_trace, frame.f_trace_opcodes = on_event, frame.f_code.co_filename.endswith(opcodes)
            return on_event

    previous = sys.gettrace()
    sys._getframe().f_trace_opcodes = bool(opcodes)  # Python 3.12 looks at this when tracing starts.
    sys.settrace(on_call if at or opcodes else previous)
    try:
        yield visited
    finally:
        sys.settrace(previous)


def succeeds(kv, call, interrupt, refusal=None):
    """An interrupt that comes after the commit finds the call done, as one just after the call would."""
    before, evictions = dict(kv._manager.records), kv.stats().evicted_blocks
    try:
        with interrupted(interrupt):
            call()
    except KeyboardInterrupt:
        kv.stats()
        after = kv._manager.records
        return after.keys() != before.keys() or any(after[seq] is not before[seq] for seq in after)
    except numkv.NumKVError as error:
        failure = error
    else:
        assert refusal in (None, numkv.OutOfBlocksError)
        return True
    assert type(failure) is refusal
    assert refusal is not numkv.OutOfBlocksError or kv.stats().evicted_blocks == evictions
    return False


@contextlib.contextmanager
def failing_compaction(error):
    """The last moment at which it can fail: room is made, and the first tokens have been copied."""

    def failing(move):
        def move_and_fail(*args):
            move(*args)
            raise error

        return move_and_fail

    with mock.patch.multiple(rewrite, take_out=failing(rewrite.take_out), copy_tokens=failing(rewrite.copy_tokens)):
        yield


def _assert_hands_out(region, numbers):
    start, stop = region._span
    assert region.floor <= start <= stop <= region.ceiling
    assert sorted([*numbers, *region._holes]) == list(range(start, stop))


def assert_accounted(kv):
    """With no step open, every block has as many holders as sequences use it, and a place that no other overlaps."""
    stats, manager = kv.stats(), kv._manager
    pool, records, used, shared = manager.pool, manager.records.values(), 0, 0
    by_class = [display._blocks_of(manager, record) for record in records]
    assert manager.open is None
    assert not pool.promised
    for record in records:
        for blocks, dropped, _ in (holding for own in record.holdings for holding in own):
            assert len(blocks) == -(-(record.length - dropped) // kv.block_size)
    for number, blocks in enumerate(pool.classes):
        index, tables = blocks.index, [own[number] for own in by_class]
        users = collections.Counter(block for table in tables for block in table.tolist())
        assert {block: count for block, count in enumerate(blocks.holders.tolist()) if count} == users
        occupied = sorted([*users, *blocks.cached])
        assert np.flatnonzero(blocks.places >= 0).tolist() == occupied
        _assert_hands_out(blocks._numbers, occupied)
        _assert_hands_out(blocks.region, blocks.places[occupied].tolist())
        assert set(blocks.cached) <= set(index.keys) <= set(occupied)
        assert index.keys == {
            block: key for key, first in index._first.items() for block in (first, *index._others.get(key, ()))
        }
        assert {*index._others, *index._provisional} <= set(index._first)
        used, shared = used + len(users) * blocks.size, shared + sum(n > 1 for n in users.values()) * blocks.size
    assert (stats.free_blocks, stats.shared_blocks) == (kv.num_blocks - pool.units(used), pool.units(shared))
    if type(kv) is numkv.KVCache:
        edges = [
            pool.start_of(number) + place * pool.classes[number].size
            for number in manager.layout.order
            for place in (pool.classes[number].region.floor, pool.classes[number].region.ceiling)
        ]
        assert edges == sorted(edges)
        assert edges[-1] * manager.layout.grain <= kv.nbytes

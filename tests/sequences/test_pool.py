"""The pool alone: blocks of several sizes in one memory, which is a list here."""

import math

import hypothesis
import pytest
from hypothesis import strategies as st

from numkv import OutOfBlocksError
from numkv.models.footprint import Group, Layout
from numkv.sequences.blocks.history import _CHUNK, History
from numkv.sequences.blocks.journal import Journal
from numkv.sequences.blocks.pool import BlockPool

quickly = hypothesis.settings(max_examples=60, deadline=None, database=None, derandomize=True)


@quickly
@hypothesis.given(data=st.data())
def test_whatever_is_free_can_be_taken_in_any_size_and_no_block_loses_its_contents(data):
    draw = data.draw
    sizes = draw(st.lists(st.integers(1, 12), min_size=1, max_size=5))
    sizes = [size // math.gcd(*sizes) for size in sizes]
    layout = Layout((), 1, [Group(None, None, {})] * len(sizes), {}, sizes)
    capacity = sum(sizes) + draw(st.integers(0, 60))
    memory, held, journal = [None] * (capacity + layout.slack), [], Journal()

    def units(number, place):
        start = pool.start_of(number) + place * sizes[number]
        assert 0 <= start <= len(memory) - sizes[number]
        return slice(start, start + sizes[number])

    def copy(number, sources, targets):
        for source, target in zip(sources, targets, strict=True):
            memory[units(number, target)] = memory[units(number, source)]

    def take(counts):
        pool.make_room(counts)
        for number, (blocks, count) in enumerate(zip(pool.classes, counts, strict=True)):
            for block in (taken := blocks.take(count)).tolist():
                memory[units(number, blocks.places[block])] = [(number, block)] * sizes[number]
                if block % 2:
                    blocks.publish(b"%d" % block, block)
            held.extend((blocks, each) for each in taken[:, None])

    pool = BlockPool(sizes, layout.order, capacity, layout.slack, journal, copy)
    for _ in range(25):
        for _ in range(draw(st.integers(0, len(held)))):
            blocks, block = held.pop(draw(st.integers(0, len(held) - 1)))
            journal.run(lambda blocks=blocks, block=block: blocks.release(block))
        counts, free = [0] * len(sizes), capacity - sum(blocks.size for blocks, _ in held)
        for number in draw(st.permutations(range(len(sizes)))):
            most = max(free - pool.grains(counts), 0) // sizes[number]
            counts[number] = draw(st.sampled_from([0, most // 2, most, most, most + 1]))
        if pool.grains(counts) > free:
            with pytest.raises(OutOfBlocksError):
                journal.run(lambda counts=counts: take(counts))
        else:
            journal.run(lambda counts=counts: take(counts))
        for number, blocks in enumerate(pool.classes):
            for block in [*blocks.cached, *(each.item() for owner, each in held if owner is blocks)]:
                assert memory[units(number, blocks.places[block])] == [(number, block)] * sizes[number]


@quickly
@hypothesis.given(data=st.data())
def test_a_history_reads_as_the_bytes_that_it_stands_for(data):
    draw = data.draw
    history, plain = History(), b""
    near_a_chunk = st.builds(lambda chunks, off: max(chunks * _CHUNK + off, 0), st.integers(0, 3), st.integers(-2, 2))
    for _ in range(6):
        size, start, stop = draw(near_a_chunk), draw(near_a_chunk), draw(near_a_chunk)
        if draw(st.booleans()):
            more = (bytes(range(251)) * (size // 251 + 1))[:size]
            history, plain = history.extended(more), plain + more
        else:
            history, plain = history.cut(size), plain[:size]
        assert (history.size, history.read(), history.read(start, stop)) == (len(plain), plain, plain[start:stop])

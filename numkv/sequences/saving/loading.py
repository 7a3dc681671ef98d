"""Putting a saved sequence into a cache with any block size. It shares the leading blocks that the pool has."""

import itertools
from collections.abc import Hashable, Iterator

import numpy as np

from numkv.dispatch import backends
from numkv.models.footprint import blocks_for
from numkv.sequences.blocks.groups import Group, leading
from numkv.sequences.blocks.prefixes import chain
from numkv.sequences.blocks.record import TOKEN, TOKEN_BYTES, Holding, Holdings, Record, Recurrence
from numkv.sequences.manager import Manager
from numkv.sequences.saving.saved import ROUNDED, Parts, Saved, State, blocks_of, fill, parts_of
from numkv.sequences.storage import rows
from numkv.sequences.storage.tables import Table, put_back, take_out

_MOST_RELATIVES = 256  # the youngest are compared; the prefix index finds the blocks of any other


def fitted(manager: Manager, record: Record, block_size: int) -> Record:
    """A saved record, with the entries that are rounded in this cache's block size."""

    def fit(group: Group, holding: Holding) -> Holding:
        first = group.first_rounded(holding.dropped)
        return holding._replace(rounded=group.ripe(first, record.length - holding.dropped, manager.recent))

    if block_size == manager.block_size:
        return record
    holdings = zip(manager.groups, record.holdings, strict=True)
    return record._replace(holdings=tuple(tuple(fit(group, each) for each in own) for group, own in holdings))


def _closest_relative(manager: Manager, record: Record) -> Record | None:
    """The live sequence that most likely shares blocks with this one, as a fork does."""
    tokens, first = np.frombuffer(record.tokens.read(), TOKEN), record.tokens_between(0, manager.block_size)

    def kept(each: Record) -> tuple[int, list[bytes]]:
        return each.compacted_at, [own.tobytes() for own in next(iter((each.positions or {}).values()), ())]

    def likeness(other: Record) -> tuple[bool, int]:
        theirs = np.frombuffer(other.tokens_between(0, min(other.length, record.length)), TOKEN)
        return kept(other) == kept(record), int(np.append(theirs == tokens[: len(theirs)], False).argmin())

    alike = (each for each in reversed(manager.records.values()) if each.tokens_between(0, manager.block_size) == first)
    alike = (each for each in alike if each.digest_after(0) == record.digest_after(0))
    return max(itertools.islice(alike, _MOST_RELATIVES), key=likeness, default=None)


def _candidates(manager: Manager, record: Record, group: Group, relative: Record | None) -> Iterator[Holdings]:
    """Tables that may begin with the same bytes as the record's: the cached prefix, and the relative's."""
    own, size = record.holdings[group.number], group.block_size
    gone, misaligned = (0, 0) if group.window is None else divmod(own[0].dropped, size)
    if len(own) == 1 and not misaligned:
        keys = enumerate(chain(record.digest_after(0), record.tokens_between(0, record.length), size * TOKEN_BYTES))
        found = (group.serving(at).index.find(key) for at, (key, _) in itertools.islice(keys, gone, None))
        blocks = np.array(list(itertools.takewhile(lambda block: block is not None, found)), np.int64)
        yield (Holding(blocks, 0, group.ripe(group.first_rounded(gone), len(blocks) * size, 0)),)
    if relative is None or len(theirs := relative.holdings[group.number]) != len(own):
        return
    if group.window is not None and (ahead := own[0].dropped - theirs[0].dropped):
        if ahead < 0 or ahead % size:
            return
        passed, (blocks, _, rounded) = ahead // size, theirs[0]
        theirs = (Holding(blocks[passed:], own[0].dropped, range(max(rounded.stop - passed, 0))),)
    yield tuple(leading(each, (relative.length - each.dropped) // size) for each in theirs)


def _equal_blocks(table: Table, parts: Parts) -> int:
    """How many leading blocks of a table, which has only full ones, hold these bytes."""
    count = len(table.places)
    for name, own in parts_of(table).items():
        entries = (
            table.rounded
            if name.startswith(ROUNDED)
            else [at for at in range(len(table.places)) if at not in table.rounded]
        )
        if len(entries) and not (equal := (own == parts[name][: len(own)]).reshape(len(entries), -1).all(axis=1)).all():
            count = min(count, entries[int(equal.argmin())])
    return count


def _shared(manager: Manager, saved: Saved, group: Group, candidate: Holdings) -> Holdings:
    """The leading entries of each of the candidate's tables that a saved sequence can take as its own."""
    record, size, pager = saved.record, group.block_size, group.pager(candidate)
    pinned, shared = {} if manager.open is None else manager.open.pinned, []
    for theirs, (_, dropped, rounded) in zip(candidate, record.holdings[group.number], strict=True):
        is_free = [
            block not in pinned.get(kind.number, ())
            for kind, blocks in pager.split(theirs)
            for block in blocks.tolist()
        ]
        count = min((record.length - dropped) // size, [*is_free, False].index(False))
        if group.is_rounded and theirs.rounded != rounded:
            count = min(count, theirs.rounded.stop, rounded.stop) * (theirs.rounded.start == rounded.start)
        shared.append(leading(theirs, count))
    for layer, heads in manager.memory.heads(group.number).items():
        caches = manager.memory.caches[layer] if len(shared) == 1 else manager.memory.pages[group.number]
        for number, parts in zip(heads if len(shared) > 1 else [0], saved.parts[layer], strict=True):
            if count := len((own := shared[number]).blocks):
                shared[number] = leading(
                    own, _equal_blocks(Table(caches, pager.places(own), count * size, own.rounded), parts)
                )
    return tuple(shared)


def _reblock(tables: list[Table], holdings: Holdings, parts: list[Parts], block_size: int) -> None:
    """Fill tables whose rounded blocks have another size than the saved ones, by way of exact tokens."""
    for table, (_, _, rounded), own in zip(tables, holdings, parts, strict=True):
        if blocks := blocks_for(table.held, block_size):
            places = np.r_[: rounded.start, : len(rounded), rounded.start : blocks - len(rounded)]
            caches = table.caches.scratch(blocks - len(rounded), block_size, table.caches.heads, rounded=len(rounded))
            fill(source := Table(caches, places, table.held, rounded), own)
            put_back(take_out([source], [np.arange(table.held)] * caches.heads, ()), [table], again=False)


def copy_in(manager: Manager, seq: Hashable, saved: Saved) -> None:
    manager.check_new(seq, "new_seq")
    record, relative = fitted(manager, saved.record, saved.block_size), _closest_relative(manager, saved.record)
    reblocked = [group for group in manager.groups if group.is_rounded and saved.block_size != manager.block_size]
    shared, holdings = [], []
    for group, own in zip(manager.groups, record.holdings, strict=True):
        candidates = () if group in reblocked else _candidates(manager, record, group, relative)
        found = (_shared(manager, saved, group, each) for each in candidates)
        shared.append(max(found, key=lambda tables: sum(len(each.blocks) for each in tables), default=own))
    sparing = [
        run
        for group, own in zip(manager.groups, shared, strict=True)
        for each in own
        for run in group.pager(own).split(each)
    ]
    manager.make_room(blocks_of(manager, record, shared), sparing=sparing)
    for group, own in zip(manager.groups, shared, strict=True):
        group.hold(own)
    for group, starts, own in zip(manager.groups, shared, record.holdings, strict=True):
        wanted = [
            (start._replace(dropped=dropped), blocks_for(record.length - dropped, group.block_size), rounded)
            for start, (_, dropped, rounded) in zip(starts, own, strict=True)
        ]
        holdings.append(group.pager(own).extended(wanted))
        for layer in group.layers:
            tables, parts = manager.tables(layer, holdings[-1], record.length), saved.parts[layer]
            if group in reblocked:
                _reblock(tables, manager.of_layer(layer, saved.record.holdings[group.number]), parts, saved.block_size)
            else:
                for table, each, start in zip(tables, parts, manager.of_layer(layer, starts), strict=True):
                    fill(table, each, len(start.blocks))
    current, previous = (None if state is None else _state_block(manager, state) for state in saved.states)
    recurrence = Recurrence(current, previous, record.recurrence.previous_length)
    manager.store(seq, record._replace(holdings=tuple(holdings), recurrence=recurrence), in_prompt=True)


def _state_block(manager: Manager, state: State) -> int:
    blocks, backend = manager.pool.classes[-1], backends[manager.memory.device]
    block = blocks.take(1).item()
    for layer in manager.layout.state_starts:
        for name, array in manager.memory.state(layer, blocks.places.item(block)).items():
            rows.copy_whole(backend.from_host(state[layer, name]), array.reshape(-1).view(np.uint8))
    return int(block)

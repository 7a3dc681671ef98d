"""Which sequence holds which blocks. Every method runs inside `Manager.atomically`."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from numkv.compression.policies import Compression
from numkv.core.errors import BoundsError, DTypeError, InvalidArgumentError
from numkv.models.footprint import Layout
from numkv.models.layers import SharedLayer
from numkv.sequences.allocation import Allocation, Append, Need, as_append, plan_allocation
from numkv.sequences.blocks.pool import BlockPool
from numkv.sequences.blocks.prefixes import DIGEST_BYTES, chain
from numkv.sequences.blocks.size_class import NO_BLOCKS
from numkv.sequences.groups import Group
from numkv.sequences.history import History
from numkv.sequences.hits import chunk_end, longest_hit
from numkv.sequences.memory import Memory
from numkv.sequences.record import TOKEN_BYTES, Holding, Record, Recurrence
from numkv.sequences.states import States

T = TypeVar("T")
_MOST_SEEN = 2**16


class Reservation(NamedTuple):
    """What the open step holds. Records change only when it commits."""

    appends: list[Append]
    holdings: dict[Hashable, tuple[Holding, ...]]  # with room for the new tokens
    taken: list[np.ndarray]  # for each size class; the states are in the order of the appends
    unwanted: list[tuple[Group, np.ndarray]]  # after the commit: spare blocks, and last ones that were copied
    needs: list[Need]
    is_abandoned: Callable[[], bool]


class Manager:
    def __init__(
        self,
        layout: Layout,
        memory: Memory,
        pool: BlockPool,
        rollback: int,
        prefix_caching: bool,
        compression: Compression | None,
    ) -> None:
        self.layout, self.memory, self.pool, self.journal = layout, memory, pool, pool.journal
        self.block_size, self.rollback = layout.block_size, rollback
        self.prefix_caching, self.compression = prefix_caching, compression
        self.groups = [Group(n, each, pool.classes[n], self.block_size) for n, each in enumerate(layout.groups)]
        self.full_groups = [group for group in self.groups if group.window is None]
        self.full_layers = sorted(layer for group in self.full_groups for layer in group.layers)
        self.states = States(len(self.groups), pool.classes[-1], self.block_size) if layout.state_starts else None
        # For each layer that attends: the layer whose keys it reads, and that one's group.
        self.routes = {layer: (layer, group) for group in self.groups for layer in group.layers}
        shared = {index: each.source for index, each in enumerate(layout.layers) if isinstance(each, SharedLayer)}
        self.routes |= {index: self.routes[source] for index, source in shared.items()}
        self.records: dict[Hashable, Record] = {}
        self.open: Reservation | None = None
        self.prompt_tokens = self.hit_tokens = 0
        self._has_windows = len(self.full_groups) < len(self.groups)
        self._seen: OrderedDict[bytes, None] = OrderedDict()  # a hint for `next_chunk`, where no layer attends

    def atomically(self, change: Callable[..., T], *args: object) -> T:
        return self.journal.run(self._after_tidying, change, args)

    def _after_tidying(self, change: Callable[..., T], args: tuple[object, ...]) -> T:
        if self.open is not None and self.open.is_abandoned():
            self.tidy()
        return change(*args)

    def look(self, query: Callable[..., T], *args: object) -> T:
        """`atomically`, for what changes nothing."""
        with self.journal.lock:
            return query(*args) if self.open is None and self.journal.is_idle else self.atomically(query, *args)

    def tidy(self) -> None:
        """Give back the blocks of a step that will never commit."""
        if self.open is not None and self.open.is_abandoned():
            for blocks, taken in zip(self.pool.classes, self.open.taken, strict=True):
                blocks.release(taken)
            self.journal.assign(self, "open", None)
            self.journal.settle()

    def make_room(self, counts: Sequence[int], hoped: Sequence[int] | None = None) -> None:
        """`BlockPool.make_room`. The open step has handed out views of its states, so those cannot move."""
        fixed = None
        if self.states is not None and self.open is not None and self.open.appends:
            current = [each.record.recurrence.current for each in self.open.appends]
            blocks = [*self.open.taken[-1].tolist(), *(block for block in current if block is not None)]
            fixed = int(self.states.blocks.places[blocks].min())
        self.pool.make_room(counts, hoped, fixed)

    # ---- Looking up

    def has(self, seq: Hashable, arg: str = "seq") -> bool:
        try:
            return seq in self.records
        except TypeError:
            raise DTypeError(arg, f"{arg} is a {type(seq).__name__}, but a sequence's id must be hashable") from None

    def get(self, seq: Hashable, arg: str = "seq") -> Record:
        try:
            return self.records[seq]
        except (KeyError, TypeError):
            self.has(seq, arg)
        raise InvalidArgumentError(arg, f"{arg} names {seq!r}, but the cache has no such sequence")

    def get_idle(self, seq: Hashable) -> Record:
        record = self.get(seq)
        if self.open is not None and seq in self.open.holdings:
            raise InvalidArgumentError("seq", f"seq is {seq!r}, which is in the open step: end the step first")
        return record

    def check_new(self, seq: Hashable, arg: str) -> None:
        if self.has(seq, arg):
            raise InvalidArgumentError(arg, f"{arg} is {seq!r}, but the cache already has that sequence")

    # ---- Sequences

    def hold(self, record: Record) -> None:
        for group, holding in zip(self.groups, record.holdings, strict=True):
            group.blocks.hold(holding.blocks)
        if self.states is not None:
            self.states.share(record.recurrence)

    def release(self, record: Record) -> None:
        for group, holding in zip(self.groups, record.holdings, strict=True):
            group.blocks.release(holding.blocks)
        if self.states is not None:
            self.states.blocks.release(record.recurrence.blocks)

    def add(self, seq: Hashable, prompt: bytes, salt: bytes, prompt_end: int) -> int:
        self.check_new(seq, "seq")
        holdings = (Holding(),) * len(self.groups)
        record = Record(History().extended(prompt), History(tail=salt), 0, holdings, prompt_end=prompt_end)
        self.journal.assign(self, "prompt_tokens", self.prompt_tokens + prompt_end)
        return self._take_hit(seq, record._replace(started=False)).length

    def _take_hit(self, seq: Hashable, record: Record) -> Record:
        """Move a sequence that has not stepped to the longest prefix that is cached."""
        if self.prefix_caching:
            computed = max(0 if self.compression is None else self.compression.window, 1)
            salt, tokens = record.digest_after(0), record.tokens_between(0, max(record.prompt_end - computed, 0))
            pinned = [()] * len(self.groups) if self.open is None else [need.pinned for need in self.open.needs]
            hit = longest_hit(salt, tokens, self.block_size, self.groups, self.states, pinned, self._seen)
            record = before = record._replace(parts_at=hit.attended)
            if hit.length > before.length:
                record = record._replace(
                    digests=History().extended(salt + hit.digests),
                    length=hit.length,
                    holdings=hit.holdings,
                    recurrence=Recurrence(hit.state, provisional=hit.key),  # which holding it makes lasting
                )
                self.hold(record)
                self.release(before)
                self.journal.assign(self, "hit_tokens", self.hit_tokens + hit.length - before.length)
        self.journal.put(self.records, seq, record)
        return record

    def next_chunk(self, seq: Hashable, most: int) -> bytes:
        record = self.get_idle(seq)
        if not record.started:
            record = self._take_hit(seq, record)
        end = chunk_end(record, most, self.block_size, self.prefix_caching and self.states is not None)
        return record.tokens_between(record.length, end)

    def fork(self, seq: Hashable, new_seq: Hashable) -> None:
        record = self.get_idle(seq)
        self.check_new(new_seq, "new_seq")
        self.hold(record)
        self.journal.put(self.records, new_seq, record)

    def free(self, seq: Hashable) -> None:
        self.release(self.get_idle(seq))
        self.journal.remove(self.records, seq)

    def truncate(self, seq: Hashable, length: int) -> None:
        record = self.get_idle(seq)
        self._check_truncation(record, length)
        if not (removed := record.length - length):
            return
        record = record._replace(
            tokens=record.tokens.cut(length * TOKEN_BYTES),
            digests=record.digests.cut((1 + length // self.block_size) * DIGEST_BYTES),
            length=length,
            holdings=tuple(group.cut(each, length) for group, each in zip(self.groups, record.holdings, strict=True)),
            recurrence=record.recurrence if self.states is None else self.states.rewind(record, length),
            masked_from=None if record.masked_from is None or record.masked_from >= length else record.masked_from,
            queries=tuple(queries[:-removed] for queries in record.queries),
            started=True,
        )
        self.journal.put(self.records, seq, record)

    def _check_truncation(self, record: Record, length: int) -> None:
        if not 0 <= length <= record.length:
            raise BoundsError("length", f"length is {length}, but must be from 0 to the sequence's {record.length}")
        shortest = max(map(Group.shortest, self.groups, record.holdings), default=0)
        if self.states is not None and length < (least := max(shortest, record.compacted_at)):
            self.states.refuse(record, length, least)
        if length < record.compacted_at:
            reason = f"the sequence was compacted at {record.compacted_at} tokens, and only later ones can be dropped"
            raise BoundsError("length", f"length is {length}, but {reason}")
        if length < shortest:
            raise BoundsError("length", f"length is {length}, but its window was released: the least is {shortest}")
        if self.states is not None and not self.states.has(record, length):
            self.states.refuse(record, length, least)

    def store(self, seq: Hashable, record: Record, in_prompt: bool) -> None:
        """Make `record`, whose blocks are held and written, the sequence's. Its finished blocks are dealt with here."""
        if self.prefix_caching and not record.compacted_at:
            servable = record.length if record.masked_from is None else record.masked_from
            if servable // self.block_size > record.offered:
                record = self._publish(record, servable, in_prompt)
        if self._has_windows:
            earliest = record.length - self.rollback
            holdings = [group.slide(each, earliest) for group, each in zip(self.groups, record.holdings, strict=True)]
            record = record._replace(holdings=tuple(holdings))
        self.journal.put(self.records, seq, record)

    def _publish(self, record: Record, servable: int, in_prompt: bool) -> Record:
        size, first = self.block_size, record.offered
        tokens = record.tokens_between(first * size, servable)
        keys, digests = zip(*chain(record.digest_after(first), tokens, size * TOKEN_BYTES), strict=True)
        for group, holding in zip(self.groups, record.holdings, strict=True):
            group.publish(holding, first, keys)
        if self.states is not None and record.length == (first + len(keys)) * size:
            record = record._replace(recurrence=self.states.publish(record.recurrence, keys[-1], in_prompt))
        if not self.groups:
            self._seen.update(dict.fromkeys(digests))
            while len(self._seen) > _MOST_SEEN:
                self._seen.popitem(last=False)
        return record._replace(digests=record.digests.extended(b"".join(digests)))

    # ---- Steps

    def appends(self, tokens: Mapping[Hashable, bytes]) -> list[Append]:
        return [as_append(seq, self.get(seq, "tokens"), new) for seq, new in tokens.items()]

    def check_step(self, tokens: Mapping[Hashable, bytes]) -> list[Append]:
        if self.open is not None:
            raise InvalidArgumentError("tokens", "another step is open, but a cache runs one step at a time")
        return self.appends(tokens)

    def recheck_step(self, tokens: Mapping[Hashable, bytes], appends: list[Append]) -> list[Append]:
        """`check_step`, which gave `appends` a moment ago."""
        for each in appends:
            if self.records.get(each.seq) is not each.record:
                return self.check_step(tokens)
        return appends if self.open is None else self.check_step(tokens)

    def blocks_needed(self, tokens: Mapping[Hashable, bytes]) -> int:
        return self.pool.units(plan_allocation(self.appends(tokens), self.groups, self.pool, self.compression).counts)

    def reserve(self, appends: list[Append], is_abandoned: Callable[[], bool]) -> Reservation:
        plan = plan_allocation(appends, self.groups, self.pool, self.compression)
        holdings = {each.seq: each.record.holdings for each in appends}
        reservation = Reservation(appends, holdings, [NO_BLOCKS] * len(plan.counts), [], plan.needs, is_abandoned)
        if any(plan.counts) or plan.reclaimed:
            self._take_blocks(plan, reservation)
        self.journal.assign(self, "open", reservation)
        return reservation

    def _take_blocks(self, plan: Allocation, reservation: Reservation) -> None:
        hoped = None
        if any(need.moving for need in plan.needs):  # so that a compressed prompt's blocks can stay cached
            hoped = [count + need.moving for count, need in zip(plan.counts, plan.needs, strict=False)]
            hoped += plan.counts[len(hoped) :]
        self.make_room(plan.counts, hoped)
        reservation.taken[:] = [each.take(count) for each, count in zip(self.pool.classes, plan.counts, strict=True)]
        for group, block in plan.reclaimed:
            group.blocks.index.forget(block)
        for group, need, fresh in zip(self.groups, plan.needs, reservation.taken, strict=False):
            if len(fresh):
                self._extend(group, need, fresh, reservation)

    def _extend(self, group: Group, need: Need, fresh: np.ndarray, reservation: Reservation) -> None:
        """Deal out one group's `fresh` blocks."""
        outgrown, copies, dealt = [], [], 0
        for writer, (append, growth) in enumerate(zip(reservation.appends, need.growth, strict=True)):
            if count := growth + (writer in need.copying):
                holdings = list(reservation.holdings[append.seq])
                blocks, dropped = holdings[group.number]
                if writer in need.copying:
                    outgrown.append(blocks[-1])
                    copies.append(fresh[dealt])
                    blocks = blocks[:-1]
                holdings[group.number] = Holding(np.concatenate([blocks, fresh[dealt : dealt + count]]), dropped)
                reservation.holdings[append.seq], dealt = tuple(holdings), dealt + count
        if copies:
            self.memory.copy(group.number, group.blocks.places[outgrown], group.blocks.places[copies])
        if outgrown or need.spare:
            reservation.unwanted.append((group, np.concatenate([np.array(outgrown, np.int64), fresh[dealt:]])))

    def commit(
        self, reservation: Reservation, masked: bool, queries: Mapping[Hashable, tuple[np.ndarray, ...]]
    ) -> None:
        for group, blocks in reservation.unwanted:
            group.blocks.release(blocks)
        if self.states is not None:
            oldest = [each.record.recurrence.previous for each in reservation.appends]
            self.states.blocks.release(np.array([block for block in oldest if block is not None], np.int64))
        for number, (seq, before, unknown, added) in enumerate(reservation.appends):
            length, recurrence = before.length + added, before.recurrence
            if self.states is not None:
                state = reservation.taken[-1].item(number)
                recurrence = Recurrence(state, recurrence.current, before.length, recurrence.provisional)
            record = Record(
                before.tokens.extended(unknown),
                before.digests,
                length,
                reservation.holdings[seq],
                recurrence,
                compacted_at=before.compacted_at,
                masked_from=before.length if masked and before.masked_from is None else before.masked_from,
                prompt_end=before.prompt_end if length < before.prompt_end else 0,
                queries=queries.get(seq, ()),
                parts_at=before.parts_at,
            )
            self.store(seq, record, length <= before.prompt_end)
        self.journal.assign(self, "open", None)

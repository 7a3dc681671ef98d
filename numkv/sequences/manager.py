"""Which sequence holds which blocks. Every method runs inside `Manager.atomically`."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Protocol, TypeVar

import numpy as np

from numkv.compression.policies import Compression
from numkv.core.errors import BoundsError, DTypeError, InvalidArgumentError, OutOfBlocksError
from numkv.core.operands import UNBOUNDED
from numkv.models.footprint import Layout, recent_tokens
from numkv.models.layers import SharedLayer
from numkv.sequences.blocks.groups import Group
from numkv.sequences.blocks.history import History
from numkv.sequences.blocks.hits import Elsewhere, Hit, Search, chunk_end, longest_hit, search
from numkv.sequences.blocks.pool import BlockPool
from numkv.sequences.blocks.prefixes import DIGEST_BYTES, chain
from numkv.sequences.blocks.record import TOKEN_BYTES, Holding, Holdings, Record, Recurrence
from numkv.sequences.blocks.size_class import SizeClass, Watcher
from numkv.sequences.blocks.states import States
from numkv.sequences.reserving.allocation import Allocation, Append, Planner, as_append
from numkv.sequences.reserving.reservation import Reservation
from numkv.sequences.reserving.trees import Tree
from numkv.sequences.storage.memory import Caches, Memory
from numkv.sequences.storage.tables import Rotation, Table

T = TypeVar("T")
Tokens = Mapping[Hashable, bytes]
Trees = Mapping[Hashable, Tree]
Published = tuple[SizeClass, int, int]  # with a block's number in its sequence, and the block or state
_MOST_SEEN = 2**16


class StoreLink(Watcher, Protocol):
    """See `numkv.sequences.store.link`."""

    def offer(self, record: Record, blocks: Iterable[Published], is_lasting: bool) -> None: ...

    def used(self, manager: "Manager", record: Record) -> None: ...

    def match(self, manager: "Manager", record: Record) -> int: ...

    def load(self, manager: "Manager", record: Record) -> int: ...

    def flush(self) -> None: ...


class Manager:
    IS_FRUGAL = False  # see `Planner`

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
        self.groups = [Group(number, layout, pool) for number in range(len(layout.groups))]
        self.full_groups = [group for group in self.groups if group.window is None]
        self.full_layers = sorted(layer for group in self.full_groups for layer in group.layers)
        self.states = States(pool.classes[-1], self.block_size) if layout.state_starts else None
        self.planner = Planner(self.groups, pool, memory, compression, self.IS_FRUGAL)
        # For each layer that attends: the layer whose keys it reads, and that one's group.
        self.routes = {layer: (layer, group) for group in self.groups for layer in group.layers}
        shared = {index: each.source for index, each in enumerate(layout.layers) if isinstance(each, SharedLayer)}
        self.routes |= {index: self.routes[source] for index, source in shared.items()}
        self.records: dict[Hashable, Record] = {}
        self.open: Reservation | None = None
        self.link: StoreLink | None = None
        self.prompt_tokens = self.hit_tokens = self.stored_hit_tokens = 0
        self.has_warned = not any(group.head.key_format.quantised for group in layout.groups)  # of outliers
        self._has_windows = len(self.full_groups) < len(self.groups)
        self._rounds = any(group.is_rounded for group in self.groups)
        self._chores: list[Callable[[], None]] = []  # the last goes first
        self._seen: OrderedDict[bytes, None] = OrderedDict()  # a hint for `next_chunk`, where no layer attends

    def attach(self, link: StoreLink) -> None:
        self.link = link
        for kind in self.pool.classes:
            kind.watcher = link

    def atomically(self, change: Callable[..., T], *args: object) -> T:
        return self.journal.run(self._after_tidying, change, args)

    def _after_tidying(self, change: Callable[..., T], args: tuple[object, ...]) -> T:
        if self._chores:
            self.finish(())
        if self.open is not None and self.open.is_abandoned():
            self.tidy()
        return change(*args)

    def finish(self, chores: Sequence[Callable[[], None]]) -> None:
        """Commit the running change, and then do these in turn. After an interrupt, the next change does the rest."""
        self.journal.replace_tail(self._chores, 0, [*reversed(chores), *self._chores])
        self.journal.settle()
        while self._chores:
            self._chores[-1]()
            self.journal.replace_tail(self._chores, len(self._chores) - 1, [])
            self.journal.settle()

    def look(self, query: Callable[..., T], *args: object) -> T:
        """`atomically`, for what changes nothing."""
        with self.journal.lock:
            is_tidy = self.open is None and not self._chores and self.journal.is_idle
            return query(*args) if is_tidy else self.atomically(query, *args)

    def tidy(self) -> None:
        """Give back the blocks of a step that will never commit."""
        if self.open is not None and self.open.is_abandoned():
            for blocks, taken in zip(self.pool.classes, self.open.taken, strict=True):
                blocks.release(taken)
            self.journal.assign(self, "open", None)
            self.journal.assign(self.pool, "promised", 0)
            self.journal.settle()

    @property
    def fixed_states(self) -> int | None:
        """The open step has handed out views of its states, so none can move from this place on."""
        if self.states is None or self.open is None or not self.open.appends:
            return None
        current = [each.record.recurrence.current for each in self.open.appends]
        blocks = [*self.open.taken[-1].tolist(), *(block for block in current if block is not None)]
        return int(self.states.blocks.places[blocks].min())

    def make_room(
        self,
        counts: Sequence[int],
        hoped: Sequence[int] | None = None,
        sparing: Sequence[tuple[SizeClass, np.ndarray]] = (),
    ) -> None:
        """`BlockPool.make_room`. It evicts none of the blocks in `sparing`, which the caller will hold."""
        if sparing:
            with_cached = list(counts)
            for kind, blocks in sparing:
                with_cached[kind.number] += int(np.count_nonzero(kind.holders[blocks] == 0))
            self.pool.require(with_cached, self.fixed_states)
            for kind, blocks in sparing:
                kind.refresh(blocks)
        self.pool.make_room(counts, hoped, self.fixed_states)

    @property
    def recent(self) -> int:
        return recent_tokens(self.rollback)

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

    def check_policy_can_spare(self, seq: Hashable, record: Record, action: str) -> None:
        if self.compression is not None and self.compression.prompt_queries(record.length, record.prompt_end):
            reason = "the policy needs the last tokens of its unfinished prompt"
            raise InvalidArgumentError("seq", f"seq {seq!r} cannot {action} yet: {reason}")

    def of_layer(self, layer: int, holdings: Holdings) -> Holdings:
        """Those of its group's tables that a layer with keys has."""
        if len(holdings) == 1:
            return holdings
        heads = self.memory.heads(self.routes[layer][1].number)[layer]
        return holdings[heads.start : heads.stop]

    def held_by_head(self, record: Record, layer: int) -> list[int]:
        own = self.of_layer(layer, record.holdings[self.routes[layer][1].number])
        return [record.length - each.dropped for each in own] * (self.memory.caches[layer].heads // len(own))

    def tables(self, layer: int, holdings: Holdings, length: int) -> list[Table]:
        """Where a layer's tokens are now. `holdings` are those of its group."""
        _, group = self.routes[layer]
        first = self.memory.heads(group.number)[layer].start if len(holdings) > 1 else 0
        return self.tables_in(self.memory.caches[layer], first, group, holdings, length)

    def tables_in(self, span: Caches, first: int, group: Group, holdings: Holdings, length: int) -> list[Table]:
        """For the heads of `span`, which are the group's from number `first` on."""
        caches, pager = span if len(holdings) == 1 else self.memory.pages[group.number], group.pager(holdings)
        own = holdings if len(holdings) == 1 else holdings[first : first + span.heads]
        return [Table(caches, pager.places(each), length - each.dropped, each.rounded) for each in own]

    def rotations(self, record: Record, layer: int) -> list[Rotation]:
        """Those that bring a layer's stored keys to their positions."""
        if record.turn is None or layer not in record.turn.angles:
            return []
        start = record.turn.start if self.routes[layer][1].window is None else 0
        return [Rotation(start, UNBOUNDED, -record.turn.angles[layer], record.turn.interleaved)]

    def positions(self, record: Record, layer: int) -> list[np.ndarray]:
        """Of each head's tokens; -1 where a file did not have them."""
        held = self.held_by_head(record, layer)
        if not record.compacted_at or self.routes[layer][1].window is not None:
            return [np.arange(record.length - count, record.length) for count in held]
        later = np.arange(record.compacted_at, record.length)
        known = record.positions[layer] if record.positions else [np.full(count - len(later), -1) for count in held]
        return [np.concatenate([each, later]) for each in known]

    # ---- Sequences

    def hold(self, record: Record) -> None:
        for group, holdings in zip(self.groups, record.holdings, strict=True):
            group.hold(holdings)
        if self.states is not None:
            self.states.share(record.recurrence)

    def release(self, record: Record) -> None:
        for group, holdings in zip(self.groups, record.holdings, strict=True):
            group.release(holdings)
        if self.states is not None:
            self.states.blocks.release(record.recurrence.blocks)

    def new_record(self, prompt: bytes, salt: bytes, prompt_end: int) -> Record:
        holdings = ((Holding(),),) * len(self.groups)
        return Record(History().extended(prompt), History(tail=salt), 0, holdings, prompt_end=prompt_end, started=False)

    def add(self, seq: Hashable, prompt: bytes, salt: bytes, prompt_end: int) -> int:
        self.check_new(seq, "seq")
        length = self._take_hit(seq, self.new_record(prompt, salt, prompt_end)).length
        self.journal.assign(self, "prompt_tokens", self.prompt_tokens + prompt_end)
        return length

    @property
    def _computed(self) -> int:
        """The tokens that a hit leaves: for the logits, for a policy's queries, and to have the latest ones exact."""
        return max(1, 0 if self.compression is None else self.compression.window, self.recent * self._rounds)

    def search(self, record: Record, elsewhere: Elsewhere | None = None) -> Search:
        """For a sequence that has not stepped."""
        tokens = record.tokens_between(0, max(record.prompt_end - self._computed, 0) * self.prefix_caching)
        pinned = {} if self.open is None else self.open.pinned
        salt = record.digest_after(0)
        return search(salt, tokens, self.block_size, self.groups, self.states, pinned, self._seen, elsewhere)

    def find_hit(self, record: Record) -> Hit:
        """In the pool."""
        return longest_hit(self.search(record), self.block_size, self.groups)

    def match(self, record: Record) -> int:
        length = self.find_hit(record).length
        return length if self.link is None else max(length, self.link.match(self, record._replace(length=length)))

    def _take_hit(self, seq: Hashable, record: Record) -> Record:
        """Move a sequence that has not stepped to the longest prefix that is cached. It may make room."""
        hit = self.find_hit(record)
        if self.link is not None:
            in_pool = max(hit.length, record.length)
            attended = self.link.load(self, record._replace(length=in_pool))
            hit = self.find_hit(record)
            hit = hit._replace(attended=max(hit.attended, attended))
            self.journal.assign(self, "stored_hit_tokens", self.stored_hit_tokens + max(hit.length - in_pool, 0))
        record = before = record._replace(parts_at=hit.attended)
        if hit.length > before.length:
            record = record._replace(
                digests=History().extended(record.digest_after(0) + hit.digests),
                length=hit.length,
                holdings=hit.holdings,
                recurrence=Recurrence(hit.state, provisional=hit.key),  # which holding it makes lasting
            )
            self.hold(record)
            self.release(before)
            self.journal.assign(self, "hit_tokens", self.hit_tokens + hit.length - before.length)
            if self.link is not None:
                self.link.used(self, record)
        self.journal.put(self.records, seq, record)
        return record

    def next_chunk(self, seq: Hashable, most: int) -> bytes:
        record = self.get_idle(seq)
        if not record.started:
            record = self._take_hit(seq, record)
        keeps_states = self.prefix_caching and self.states is not None
        return record.tokens_between(
            record.length, chunk_end(record, most, self.block_size, keeps_states, self._computed)
        )

    def clear_prefixes(self) -> None:
        for kind in self.pool.classes:
            kind.clear()
        self.journal.assign(self, "_seen", OrderedDict())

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
        is_plain = record.masked_from is None or record.masked_from >= length
        record = record._replace(
            tokens=record.tokens.cut(length * TOKEN_BYTES),
            digests=record.digests.cut((1 + length // self.block_size) * DIGEST_BYTES),
            length=length,
            holdings=tuple(group.cut(each, length) for group, each in zip(self.groups, record.holdings, strict=True)),
            recurrence=record.recurrence if self.states is None else self.states.rewind(record, length),
            masked_from=None if is_plain else record.masked_from,
            queries=tuple(queries[:-removed] for queries in record.queries),
            started=True,
            reworked=min(record.reworked, length),
            turn=None if is_plain or not record.turn else record.turn._replace(start=min(record.turn.start, length)),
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
            published: list[Published] = []
            if is_longer := servable // self.block_size > record.offered:
                record, published = self._offer(record, servable, in_prompt)
            if is_longer or self._rounds:
                published += self._publish(record)
            if self.link is not None and seq not in self.records:
                self.link.used(self, record)  # It was loaded, and the blocks that it shares must be written first.
            elif self.link is not None and published:
                self.link.offer(record, published, in_prompt)
        if self._has_windows:
            earliest = record.length - self.rollback
            holdings = [group.slide(each, earliest) for group, each in zip(self.groups, record.holdings, strict=True)]
            record = record._replace(holdings=tuple(holdings))
        self.journal.put(self.records, seq, record)

    def _offer(self, record: Record, servable: int, in_prompt: bool) -> tuple[Record, list[Published]]:
        """Give the full blocks their keys, and publish the state if it is at the end of one."""
        size, first, published = self.block_size, record.offered, []
        tokens = record.tokens_between(first * size, servable)
        keys, digests = zip(*chain(record.digest_after(first), tokens, size * TOKEN_BYTES), strict=True)
        if self.states is not None and record.length == (first + len(keys)) * size:
            record = record._replace(recurrence=self.states.publish(record.recurrence, keys[-1], in_prompt))
            published.append((self.states.blocks, first + len(keys) - 1, record.recurrence.blocks.item(0)))
        if not self.groups:
            self._seen.update(dict.fromkeys(digests))
            while len(self._seen) > _MOST_SEEN:
                self._seen.popitem(last=False)
        return record._replace(digests=record.digests.extended(b"".join(digests))), published

    def _publish(self, record: Record) -> list[Published]:
        published = []
        for group, [holding] in zip(self.groups, record.holdings, strict=True):
            for number, block in group.unpublished(holding, record.offered):
                (kind := group.serving(number)).publish(record.key_of(number, self.block_size), block)
                published.append((kind, number, block))
        return published

    # ---- Steps

    def appends(self, tokens: Tokens, trees: Trees) -> list[Append]:
        return [as_append(seq, self.get(seq, "tokens"), new, trees.get(seq)) for seq, new in tokens.items()]

    def check_step(self, tokens: Tokens, trees: Trees) -> list[Append]:
        if self.open is not None:
            raise InvalidArgumentError("tokens", "another step is open, but a cache runs one step at a time")
        return self.appends(tokens, trees)

    def recheck_step(self, tokens: Tokens, trees: Trees, appends: list[Append]) -> list[Append]:
        """`check_step`, which gave `appends` a moment ago."""
        for each in appends:
            if self.records.get(each.seq) is not each.record:
                return self.check_step(tokens, trees)
        return appends if self.open is None else self.check_step(tokens, trees)

    def blocks_needed(self, tokens: Tokens, trees: Trees) -> int:
        return self.planner.units(self.planner.plan(self.appends(tokens, trees), self.rollback, bool(self.states)))

    def reserve(self, appends: list[Append], is_abandoned: Callable[[], bool]) -> Reservation:
        plan = self.planner.plan(appends, self.rollback, self.states is not None)
        reservation = Reservation(appends, plan, is_abandoned)
        if plan.growths or plan.promised or self.states is not None:
            self._take_blocks(plan, reservation)
        self.journal.assign(self, "open", reservation)
        return reservation

    def _take_blocks(self, plan: Allocation, reservation: Reservation) -> None:
        if (needed := self.planner.units(plan)) > (free := self.pool.free_units):
            raise OutOfBlocksError(needed, free)
        self.make_room(plan.counts)
        reservation.taken = [each.take(count) for each, count in zip(self.pool.classes, plan.counts, strict=True)]
        self.journal.assign(self.pool, "promised", plan.promised)
        for kind, block in plan.reclaimed:
            kind.forget(block)
        reservation.deal(plan.growths, self.memory)

    def stepped(self, reservation: Reservation, masked: Mapping[Hashable, object]) -> list[Record]:
        """What each sequence's record becomes. This changes nothing but the step's own blocks."""
        if reservation.ripening:
            reservation.ripen(self.memory)
        records = []
        for number, (seq, before, unknown, added, _) in enumerate(reservation.appends):
            length, recurrence = before.length + added, before.recurrence
            if self.states is not None:
                state = reservation.taken[-1].item(number)
                recurrence = Recurrence(state, recurrence.current, before.length, recurrence.provisional)
            masked_from = before.masked_from
            if masked and masked_from is None and added and seq in masked:
                masked_from = before.length
            record = Record(
                before.tokens.extended(unknown),
                before.digests,
                length,
                reservation.holdings[seq],
                recurrence,
                compacted_at=before.compacted_at,
                masked_from=masked_from,
                prompt_end=before.prompt_end if length < before.prompt_end else 0,
                parts_at=before.parts_at,
                positions=before.positions,
                turn=before.turn,
                reworked=reservation.reworked.get(seq, before.reworked),
            )
            records.append(record)
        return records

    def commit(self, reservation: Reservation, records: list[Record]) -> None:
        for kind, blocks in reservation.unwanted:
            kind.release(blocks)
        if self.states is not None:
            oldest = [each.record.recurrence.previous for each in reservation.appends]
            self.states.blocks.release(np.array([block for block in oldest if block is not None], np.int64))
        for append, record in zip(reservation.appends, records, strict=True):
            self.store(append.seq, record, record.length <= append.record.prompt_end)
        self.journal.assign(self, "open", None)

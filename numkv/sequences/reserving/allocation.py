"""The blocks that a step would take from the pool. Planning changes nothing."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from numkv.compression.policies import Compression
from numkv.core.errors import InvalidArgumentError
from numkv.models.footprint import blocks_for, recent_tokens
from numkv.sequences.blocks.groups import Group, Pager
from numkv.sequences.blocks.pool import BlockPool
from numkv.sequences.blocks.record import TOKEN, TOKEN_BYTES, Holding, Record
from numkv.sequences.blocks.size_class import SizeClass
from numkv.sequences.reserving.trees import Tree
from numkv.sequences.storage.memory import Memory


class Append(NamedTuple):
    """One sequence's part in a step. `unknown` are those of its tokens that go beyond the prompt."""

    seq: Hashable
    record: Record
    unknown: bytes
    added: int
    tree: Tree | None = None

    @property
    def length(self) -> int:
        return self.record.length + self.added

    @property
    def completes_prompt(self) -> bool:
        return 0 < self.record.prompt_end <= self.record.length + self.added


def as_append(seq: Hashable, record: Record, tokens: bytes, tree: Tree | None = None) -> Append:
    added = len(tokens) // TOKEN_BYTES
    if not record.prompt_end:
        return Append(seq, record, tokens, added, tree)
    prompt = record.tokens_between(record.length, record.length + added)
    if tree is not None or not tokens.startswith(prompt):
        given, expected = np.frombuffer(tokens, TOKEN), np.frombuffer(prompt, TOKEN)
        depths = np.arange(added) if tree is None else tree.depths
        inside = np.flatnonzero(depths < len(expected))
        for at in inside[given[inside] != expected[depths[inside]]][:1]:
            found = f"the prompt has {expected[depths[at]]} at position {record.length + depths[at]}"
            raise InvalidArgumentError("tokens", f"tokens[{seq!r}][{at}] is {given[at]}, but {found}")
    return Append(seq, record, tokens[len(prompt) :], added, tree)


class Growth:
    """What one table takes for a step. `number` is its sequence's place in the step, and `table` its own in the group.

    It gains `added` entries. Those in `ripe` are rounded by the time of the commit, but for any before `first_kept`,
    which then go. A new entry that would not stay exact is *staged*: it gets no block, and its tokens wait outside the
    pool while their layer attends.
    """

    __slots__ = "added", "copies", "first_kept", "group", "number", "pager", "ripe", "stored", "table", "unrounds"

    def __init__(self, number: int, group: Group, table: int, pager: Pager, added: int) -> None:
        self.number, self.group, self.table, self.pager, self.added = number, group, table, pager, added
        self.copies = self.unrounds = False  # its last block, which others can read, or which is rounded
        self.ripe, self.first_kept = range(0), 0
        self.stored: np.ndarray | None = None  # which new entries are not staged, unless all

    @property
    def exact(self) -> int:
        return (self.added if self.stored is None else int(self.stored.sum())) + self.copies + self.unrounds

    @property
    def rounded(self) -> int:
        return max(self.ripe.stop - max(self.ripe.start, self.first_kept), 0)


class Allocation:
    """`counts` has the blocks of each size class, and `promised` the grains that compaction may need besides.

    `reclaimed` are cached prefixes to overwrite, for want of room for a copy. `pinned` has, by size class, the blocks
    that compaction may have to overwrite, which must gain no holder meanwhile.
    """

    __slots__ = "counts", "growths", "pinned", "promised", "reclaimed"

    def __init__(self, classes: int) -> None:
        self.counts, self.promised = [0] * classes, 0
        self.growths: list[Growth] = []
        self.reclaimed: list[tuple[SizeClass, int]] = []
        self.pinned: dict[int, set[int]] = {}


class Planner:
    """A `frugal` one stages what a window will have passed, or a policy is to compact: it serves no prefixes."""

    def __init__(
        self, groups: list[Group], pool: BlockPool, memory: Memory, compression: Compression | None, frugal: bool
    ) -> None:
        self._groups, self._pool, self._memory, self._compression = groups, pool, memory, compression
        self._frugal, self._full_groups = frugal, [group for group in groups if group.window is None]

    def spare_tokens(self, record: Record) -> int:
        """How many more the sequence can take before a layer is over its budget; negative if one is."""
        budgets, spare = self._compression.budgets, []  # type: ignore[union-attr]
        for group in self._full_groups:
            holdings = record.holdings[group.number]
            if len(holdings) == 1:
                spare.append(min(map(budgets.__getitem__, group.layers)) + holdings[0].dropped)
                continue
            dropped = [each.dropped for each in holdings]
            for layer, heads in self._memory.heads(group.number).items():
                spare.append(budgets[layer] + sum(dropped[heads.start : heads.stop]) // len(heads))
        return min(spare) - record.length

    def evicts(self, append: Append) -> bool:
        """Whether the policy is asked in this step."""
        compression, record = self._compression, append.record
        if compression is None or (compression.slack is None and not append.completes_prompt):
            return False
        queries = append.added + (len(record.queries[0]) if record.queries else 0)
        return compression.is_asked(queries, self.spare_tokens(record) - append.added, append.completes_prompt)

    def plan(self, appends: list[Append], rollback: int, states: bool) -> Allocation:
        plan = Allocation(len(self._pool.classes))
        evicting = [n for n, each in enumerate(appends) if self.evicts(each)] if self._compression else ()
        fills: dict[tuple[SizeClass, int], dict[Growth, int]] = {}  # how far each writer holds a block that others read
        for group in self._groups:
            size, is_simple = group.block_size, not group.is_rounded and not self._frugal
            for number, append in enumerate(appends):
                holdings, length = append.record.holdings[group.number], append.record.length
                pager = group.blocks if len(holdings) == 1 else group.pages
                exact = pager.exact
                for table, holding in enumerate(holdings):
                    blocks, dropped, rounded = holding
                    held, growth = length - dropped, None
                    if added := -(-(held + append.added) // size) - len(blocks):
                        growth = Growth(number, group, table, pager, added)
                    if held % size and len(blocks) - 1 in rounded:
                        growth = growth or Growth(number, group, table, pager, 0)
                        growth.unrounds = True
                    elif held % size and (exact.holders.item(last := blocks.item(-1)) > 1 or last in exact.index.keys):
                        growth = growth or Growth(number, group, table, pager, 0)
                        growth.copies = True
                        fills.setdefault((exact, last), {})[growth] = held % size
                    if not is_simple and (
                        growth or group.ripe(rounded.stop, held + append.added, recent_tokens(rollback))
                    ):
                        growth = growth or Growth(number, group, table, pager, 0)
                        self._stage(growth, append, holding, rollback, number in evicting)
                    if growth:
                        plan.growths.append(growth)
        if plan.growths or evicting or states:
            self._count(plan, appends, fills, evicting, states)
        return plan

    def _stage(self, growth: Growth, append: Append, holding: Holding, rollback: int, evicts: bool) -> None:
        group, old = growth.group, len(holding.blocks)
        growth.ripe = ripe = group.ripe(
            holding.rounded.stop - growth.unrounds, append.length - holding.dropped, recent_tokens(rollback)
        )
        if append.tree is not None:  # Which of its tokens stay is not known yet.
            return
        if self._frugal and group.window is not None:
            growth.first_kept = group.passed(holding._replace(rounded=ripe), append.length - rollback)
        elif self._frugal and evicts and growth.added > 1:
            growth.first_kept, growth.ripe = old + growth.added, range(ripe.start, ripe.start)
        if growth.added and (growth.first_kept > old or (ripe and ripe.stop > old)):
            entries = np.arange(old, old + growth.added)
            growth.stored = (entries >= growth.first_kept) & ((entries < ripe.start) | (entries >= ripe.stop))

    def _count(
        self,
        plan: Allocation,
        appends: list[Append],
        fills: dict[tuple[SizeClass, int], dict[Growth, int]],
        evicting: list[int] | tuple[()],
        states: bool,
    ) -> None:
        reclaimable = []  # writers that copy only to spare a cached prefix
        for (kind, block), writers in fills.items():
            if len(writers) == kind.holders[block]:
                longest = max(writers, key=writers.__getitem__)  # it overwrites nothing that a failed step must leave
                if block in kind.index.keys:
                    reclaimable.append((kind, block, longest))
                else:
                    longest.copies = False
        for growth in plan.growths:
            plan.counts[growth.pager.exact.number] += growth.exact
            if growth.pager.rounded is not None:
                plan.counts[growth.pager.rounded.number] += growth.rounded
        plan.counts[-1] += len(appends) * states
        if evicting and not self._frugal:
            growths = {(each.number, each.group, each.table): each for each in plan.growths}
            for number in evicting:
                self._promise(plan, number, appends[number], growths)
        while reclaimable and self.units(plan) > self._pool.free_units:
            kind, block, writer = reclaimable.pop()
            writer.copies = False
            plan.counts[kind.number] -= 1
            plan.reclaimed.append((kind, block))

    def units(self, plan: Allocation) -> int:
        return self._pool.units(self._pool.grains(plan.counts) + plan.promised)

    def _most_kept(self, group: Group, append: Append) -> int:
        """The most grains that a group can hold after the policy."""
        compression, size, heads = self._compression, group.block_size, self._memory.heads(group.number)
        assert compression is not None
        holdings, width = append.record.holdings[group.number], sum(map(len, heads.values()))
        blocks = sum(blocks_for(append.length - each.dropped, size) for each in holdings)
        budgets = [compression.budgets[layer] or append.length for layer in heads]
        if len(holdings) == 1 and (width == 1 or (compression.keeps_heads_equal and len(set(budgets)) == 1)):
            pager, tables, blocks = group.blocks, 1, min(blocks, blocks_for(budgets[0], size))
        else:
            spread = sum(
                (budget + size - 1) * len(own) // size for budget, own in zip(budgets, heads.values(), strict=True)
            )
            pager, tables, blocks = group.pages, width, min(blocks * width // len(holdings), spread)
        sizes = pager.exact.size, (pager.rounded or pager.exact).size
        most = blocks * sizes[1] + min(blocks, 2 * tables) * max(sizes[0] - sizes[1], 0)
        if pager is group.pages and len(holdings) == 1:  # The heads may turn out equal, and blocks may be padded.
            most += blocks_for(blocks, width) * max(group.blocks.exact.size - width * sizes[0], 0)
        return most

    def _promise(
        self, plan: Allocation, number: int, append: Append, growths: dict[tuple[int, Group, int], Growth]
    ) -> None:
        """Compaction takes the blocks that it leaves. Where those are shared, it needs others."""
        for group in self._full_groups:
            holdings, own = append.record.holdings[group.number], []
            pager, lacking = group.pager(holdings), self._most_kept(group, append)
            for table, holding in enumerate(holdings):
                full = (append.record.length - holding.dropped) // group.block_size
                growth = growths.get((number, group, table)) or Growth(number, group, table, pager, 0)
                lacking -= (len(holding.blocks) - full + growth.added) * pager.exact.size
                if pager.rounded is not None:
                    staged = 0 if growth.stored is None else int((~growth.stored).sum())
                    lacking -= growth.rounded * pager.rounded.size - staged * pager.exact.size
                own += [(kind, blocks[kind.holders[blocks] == 1]) for kind, blocks in pager.split(holding, 0, full)]
            for kind, blocks in reversed(own):
                counted = blocks[::-1][: max(blocks_for(lacking, kind.size), 0)]
                plan.pinned.setdefault(kind.number, set()).update(counted.tolist())
                lacking -= len(counted) * kind.size
            plan.promised += max(lacking, 0)

"""The blocks that a step would take from the pool. Planning changes nothing."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from numkv.compression.policies import Compression
from numkv.core.errors import InvalidArgumentError
from numkv.models.footprint import blocks_for
from numkv.sequences.blocks.pool import BlockPool
from numkv.sequences.groups import Group
from numkv.sequences.record import TOKEN, TOKEN_BYTES, Record


class Append(NamedTuple):
    """One sequence's part in a step. `unknown` are those of its tokens that go beyond the prompt."""

    seq: Hashable
    record: Record
    unknown: bytes
    added: int

    @property
    def length(self) -> int:
        return self.record.length + self.added

    def held(self, group: int) -> int:
        """The tokens that the step attends to, its own included."""
        return self.record.held(group) + self.added

    @property
    def completes_prompt(self) -> bool:
        return 0 < self.record.prompt_end <= self.record.length + self.added

    def is_compressed(self, compression: Compression, group: int) -> bool:
        """Whether the policy is asked in this step. `group` is any with full attention."""
        return self.completes_prompt and compression.is_asked(self.length, self.held(group))


class Need(NamedTuple):
    """What a step takes in one group. Appends are given by their numbers."""

    growth: list[int]  # each append's new blocks, beside a copy
    copying: set[int]  # the appends whose last block someone else can read, so that they go on in a copy
    reclaimable: dict[int, int]  # by block, those of them that copy only to spare a cached prefix
    spare: int  # blocks to compact into
    pinned: set[int]  # blocks that compaction may have to overwrite, which must gain no holder meanwhile
    moving: int  # blocks that compaction may fill


class Allocation(NamedTuple):
    needs: list[Need]
    counts: list[int]  # the blocks of each size class
    reclaimed: list[tuple[Group, int]]  # cached prefixes to overwrite, for want of room for a copy


def as_append(seq: Hashable, record: Record, tokens: bytes) -> Append:
    added = len(tokens) // TOKEN_BYTES
    if not record.prompt_end:
        return Append(seq, record, tokens, added)
    if not tokens.startswith(prompt := record.tokens_between(record.length, record.length + added)):
        given, expected = np.frombuffer(tokens, TOKEN), np.frombuffer(prompt, TOKEN)
        at = int(np.argmax(given[: len(expected)] != expected))
        position = record.length + at
        raise InvalidArgumentError(
            "tokens", f"tokens[{seq!r}][{at}] is {given[at]}, but the prompt has {expected[at]} at position {position}"
        )
    return Append(seq, record, tokens[len(prompt) :], added)


def plan_allocation(
    appends: list[Append], groups: Sequence[Group], pool: BlockPool, compression: Compression | None
) -> Allocation:
    plan = Allocation([], [], [])
    for group in groups:
        plan.needs.append(need := _need(appends, group, compression))
        plan.counts.append(sum(need.growth) + len(need.copying) + need.spare)
    if len(pool.classes) > len(groups):
        plan.counts.append(len(appends))  # a new state each
    for number, need in enumerate(plan.needs):
        while need.reclaimable and pool.units(plan.counts) > pool.available:
            block, writer = need.reclaimable.popitem()
            need.copying.remove(writer)
            plan.counts[number] -= 1
            plan.reclaimed.append((groups[number], block))
    return plan


def _need(appends: list[Append], group: Group, compression: Compression | None) -> Need:
    size, number, holders, indexed = group.block_size, group.number, group.blocks.holders, group.blocks.index.keys
    growth: list[int] = []
    fills: dict[int, dict[int, int]] = {}  # for each unfinished block that others can read, how far its writers hold it
    for _, record, _, added in appends:
        blocks, dropped = record.holdings[number]
        held = record.length - dropped
        if held % size and (holders.item(last := blocks.item(-1)) > 1 or last in indexed):
            fills.setdefault(last, {})[len(growth)] = held % size
        growth.append(-(-(held + added) // size) - len(blocks))
    need = Need(growth, set(), {}, 0, set(), 0)
    for block, writers in fills.items():
        need.copying.update(writers)
        if len(writers) == holders[block]:
            longest = max(writers, key=writers.__getitem__)  # it overwrites nothing that a failed step must leave
            if block in indexed:
                need.reclaimable[block] = longest
            else:
                need.copying.remove(longest)
    if compression is not None and group.window is None:
        for each, grown in zip(appends, growth, strict=True):
            if each.is_compressed(compression, number):
                kept = blocks_for(compression.budget or each.held(number), size)
                lacking, own = _room_to_compact(each.record, group, grown, kept)
                need = need._replace(spare=need.spare + lacking, moving=need.moving + kept)
                need.pinned.update(own)
    return need


def _room_to_compact(record: Record, group: Group, growth: int, kept: int) -> tuple[int, list[int]]:
    """How many spare blocks compaction needs beyond the sequence's own, and which earlier ones it counts on."""
    blocks = record.holdings[group.number].blocks
    full = blocks[: record.held(group.number) // group.block_size]
    lacking = max(kept - (len(blocks) + growth - len(full)), 0)
    own = full[group.blocks.holders[full] == 1][::-1][:lacking].tolist()
    return lacking - len(own), own

"""The blocks that a step would allocate from the pool. Planning changes nothing."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np

from numkv.core.errors import InvalidArgumentError
from numkv.sequences.blocks.pool import BlockPool
from numkv.sequences.record import TOKEN, TOKEN_BYTES, Record, blocks_for


class Append(NamedTuple):
    """One sequence's part in a step."""

    seq: Hashable
    record: Record
    tokens: bytes
    added: int

    @property
    def held(self) -> int:
        """The tokens that the step attends to, its own included."""
        return self.record.held + self.added

    @property
    def completes_prompt(self) -> bool:
        return 0 < self.record.prompt_end <= self.record.length + self.added


MostKept = Callable[[Append], int]  # the most tokens that compression may move when the step ends: often 0


class Allocation(NamedTuple):
    copying: set[int]  # the appends whose last block someone else can read, so that they go on in a copy
    reclaimed: list[int]  # cached prefixes to overwrite, for want of room for such a copy
    growth: list[int]  # each append's new blocks, beside a copy
    spare: int  # blocks to compact into
    pinned: set[int]  # blocks that compaction may have to overwrite, which must gain no holder meanwhile

    @property
    def needed(self) -> int:
        return len(self.copying) + sum(self.growth) + self.spare


def as_append(seq: Hashable, record: Record, tokens: bytes) -> Append:
    start = record.length * TOKEN_BYTES
    if not tokens.startswith(prompt := record.tokens[start : start + len(tokens)]):
        given, expected = np.frombuffer(tokens, TOKEN), np.frombuffer(prompt, TOKEN)
        at = int(np.argmax(given[: len(expected)] != expected))
        position = record.length + at
        raise InvalidArgumentError(
            "tokens", f"tokens[{seq!r}][{at}] is {given[at]}, but the prompt has {expected[at]} at position {position}"
        )
    return Append(seq, record, tokens, len(tokens) // TOKEN_BYTES)


def plan_allocation(appends: list[Append], pool: BlockPool, block_size: int, most_kept: MostKept | None) -> Allocation:
    growth = [blocks_for(each.held, block_size) - len(each.record.blocks) for each in appends]
    spare, pinned = 0, set()
    for each, grown in zip(appends, growth, strict=True):
        if most_kept is not None and (kept := most_kept(each)):
            lacking, own = _room_to_compact(each.record, grown, pool, block_size, kept)
            spare += lacking
            pinned.update(own)
    copying, reclaimable = _copies_on_write(appends, pool, block_size)
    plan = Allocation(copying, [], growth, spare, pinned)
    while reclaimable and plan.needed > pool.available:
        block, writer = reclaimable.popitem()
        plan.copying.remove(writer)
        plan.reclaimed.append(block)
    return plan


def _copies_on_write(appends: list[Append], pool: BlockPool, block_size: int) -> tuple[set[int], dict[int, int]]:
    """The appends that copy their last block, and by block, those that do so only to spare a cached prefix."""
    fills: Mapping[int, dict[int, int]] = defaultdict(dict)
    for index, each in enumerate(appends):
        if fill := each.record.held % block_size:
            fills[each.record.blocks[-1]][index] = fill
    copying: set[int] = set()
    reclaimable = {}
    for block, writers in fills.items():
        copying.update(writers)
        if len(writers) == pool.holders[block]:
            longest = max(writers, key=writers.__getitem__)  # it overwrites nothing that a failed step must leave
            if block in pool.index:
                reclaimable[block] = longest
            else:
                copying.remove(longest)
    return copying, reclaimable


def _room_to_compact(record: Record, growth: int, pool: BlockPool, block_size: int, kept: int) -> tuple[int, list[int]]:
    """How many spare blocks compaction needs beyond the sequence's own, and which earlier ones it counts on."""
    full = record.held // block_size
    written = len(record.blocks) + growth - full
    lacking = blocks_for(kept, block_size) - written
    own = [block for block in reversed(record.blocks[:full]) if pool.holders[block] == 1][: max(lacking, 0)]
    return max(lacking - len(own), 0), own

"""Finding how much of a prompt is cached, and where its chunks should end. Nothing here changes a cache."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from numkv.sequences.blocks.prefixes import chain
from numkv.sequences.groups import Group
from numkv.sequences.record import TOKEN_BYTES, Holdings, Record
from numkv.sequences.states import States


class Hit(NamedTuple):
    """`attended` tokens would be found if the states were there too. `key` is that of the hit's last block."""

    length: int
    digests: bytes
    holdings: tuple[Holdings, ...]
    state: int | None
    key: bytes
    attended: int


def longest_hit(
    salt: bytes,
    tokens: bytes,
    block_size: int,
    groups: Sequence[Group],
    states: States | None,
    pinned: Mapping[int, Container[int]],
    seen: Container[bytes],
) -> Hit:
    """The longest prefix for which every layer has what it needs: all blocks, a window's, or the state at its end.

    Each size class's `pinned` blocks do not count. A cache with no attention knows only which digests it has `seen`.
    """
    digests, found = [], [[] for _ in groups]  # type: list[bytes], list[list[int | None]]
    unbroken = [0] * len(groups)  # from which block on each group has had them all
    hit, state, last_key, attended = 0, None, b"", 0
    for count, (key, digest) in enumerate(chain(salt, tokens, block_size * TOKEN_BYTES), 1):
        digests.append(digest)
        is_complete, is_lost = bool(groups) or digest in seen, False
        for number, group in enumerate(groups):
            blocks = group.serving(count - 1)
            found[number].append(block := blocks.index.find(key, pinned.get(blocks.number, ())))
            if block is None:
                unbroken[number], is_complete, is_lost = count, False, is_lost or group.window is None
            elif unbroken[number] and group.first_needed(count * block_size) < unbroken[number] * block_size:
                is_complete = False
        if is_lost:
            break
        attended = count if is_complete else attended
        kept = None if states is None else states.blocks.index.find(key)
        if (is_complete or not groups) and (states is None or kept is not None):
            hit, state, last_key = count, kept, key
    holdings = tuple(group.holdings_of_hit(blocks[:hit]) for group, blocks in zip(groups, found, strict=True))
    return Hit(hit * block_size, b"".join(digests[:hit]), holdings, state, last_key, attended * block_size)


def chunk_end(record: Record, most: int, block_size: int, keeps_states: bool, computed: int) -> int:
    """Where the prompt's next chunk ends: if states are kept, at a length whose state another prompt may want.

    A hit leaves `computed` tokens.
    """
    prompt_end = min(record.prompt_end, record.tokens.size // TOKEN_BYTES)  # `truncate` drops the rest of a prompt
    end = max(min(record.length + most, prompt_end), record.length)
    if not keeps_states:
        return end
    stops = [record.parts_at, *(at // block_size * block_size for at in (prompt_end - computed, prompt_end - 1, end))]
    return min([stop for stop in stops if record.length < stop < end], default=end)

"""Finding how much of a prompt is cached, and where its chunks should end. Nothing here changes a cache."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

from numkv.sequences.blocks.groups import Group
from numkv.sequences.blocks.prefixes import chain
from numkv.sequences.blocks.record import TOKEN_BYTES, Holdings, Record
from numkv.sequences.blocks.size_class import SizeClass
from numkv.sequences.blocks.states import States

Elsewhere = Callable[[SizeClass, bytes], int | None]  # for a digest, what stands for its block, if that can be had


class Hit(NamedTuple):
    """`attended` tokens would be found if the states were there too. `key` is that of the hit's last block."""

    length: int
    digests: bytes
    holdings: tuple[Holdings, ...]
    state: int | None
    key: bytes
    attended: int


class Search(NamedTuple):
    """A prompt's leading blocks: their keys and digests, and by group what was `found` of each.

    `ends` has every hit, shortest first, as a count of blocks and a state. `attended` counts blocks too.
    """

    keys: list[bytes]
    digests: list[bytes]
    found: list[list[int | None]]
    ends: list[tuple[int, int | None]]
    attended: int


def search(
    salt: bytes,
    tokens: bytes,
    block_size: int,
    groups: Sequence[Group],
    states: States | None,
    pinned: Mapping[int, Container[int]],
    seen: Container[bytes],
    elsewhere: Elsewhere | None,
) -> Search:
    """The prefixes for which every layer has what it needs: all blocks, a window's, or the state at the end.

    Each size class's `pinned` blocks do not count. A cache with no attention knows only which digests it has `seen`.
    What the pool lacks is looked for `elsewhere`.
    """

    def find(kind: SizeClass, key: bytes, digest: bytes) -> int | None:
        block = kind.index.find(key, pinned.get(kind.number, ()))
        return elsewhere(kind, digest) if block is None and elsewhere is not None else block

    searched = Search([], [], [[] for _ in groups], [], 0)
    keys, digests, found, ends, attended = searched
    unbroken = [0] * len(groups)  # from which block on each group has had them all
    for count, (key, digest) in enumerate(chain(salt, tokens, block_size * TOKEN_BYTES), 1):
        keys.append(key)
        digests.append(digest)
        is_complete, is_lost = bool(groups) or digest in seen, False
        for number, group in enumerate(groups):
            found[number].append(block := find(group.serving(count - 1), key, digest))
            if block is None:
                unbroken[number], is_complete, is_lost = count, False, is_lost or group.window is None
            elif unbroken[number] and group.first_needed(count * block_size) < unbroken[number] * block_size:
                is_complete = False
        if is_lost:
            break
        attended = count if is_complete else attended
        if is_complete or not groups:
            kept = None if states is None else find(states.blocks, key, digest)
            if states is None or kept is not None:
                ends.append((count, kept))
    return searched._replace(attended=attended)


def longest_hit(searched: Search, block_size: int, groups: Sequence[Group]) -> Hit:
    """Of a search in the pool alone."""
    keys, digests, found, ends, attended = searched
    hit, state = ends[-1] if ends else (0, None)
    holdings = tuple(group.holdings_of_hit(blocks[:hit]) for group, blocks in zip(groups, found, strict=True))
    last_key = keys[hit - 1] if hit else b""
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

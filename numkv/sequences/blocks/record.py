"""What is known of one sequence. A record is immutable, so a fork shares it and a change replaces it whole."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from numkv.checks.indices import as_vector, refuse_first
from numkv.checks.scalars import INT64_MAX
from numkv.core.errors import InvalidArgumentError
from numkv.sequences.blocks.history import History
from numkv.sequences.blocks.prefixes import DIGEST_BYTES
from numkv.sequences.blocks.size_class import NO_BLOCKS

TOKEN = np.dtype("<i8")
TOKEN_BYTES = TOKEN.itemsize


class Holding(NamedTuple):
    """A block table. Nobody writes to the array."""

    blocks: np.ndarray = NO_BLOCKS
    dropped: int = 0  # tokens seen but not stored: they left the window, or were compacted away
    rounded: range = range(1, 1)  # the entries that are rounded blocks; a sequence's first block never is


Holdings = tuple[Holding, ...]  # in one group: a table of blocks, or if heads are unequal, one of pages for each head
Positions = Mapping[int, Sequence[np.ndarray]]  # by layer and head


class Turn(NamedTuple):
    """After a `drop`, keys of low precision are not rotated back, which would round them again each time.

    They are ahead of their positions by their layer's `angles`, and new keys and queries are turned to match. With full
    attention, the keys before position `start` are not.
    """

    start: int
    angles: Mapping[int, np.ndarray]
    interleaved: bool


class Recurrence(NamedTuple):
    """The blocks of a sequence's states. None stands for the zeros with which it starts."""

    current: int | None = None
    previous: int | None = None
    previous_length: int | None = None  # None if the state before the last step is not held
    provisional: bytes | None = None  # the key of the state that it last left as a prefix while generating

    @property
    def blocks(self) -> np.ndarray:
        return np.array([block for block in (self.current, self.previous) if block is not None], np.int64)


class Record(NamedTuple):
    tokens: History  # those seen, and then the rest of the prompt
    digests: History  # the salt's, and one for each full block that was offered to the prefix index
    length: int
    holdings: tuple[Holdings, ...]  # for each group
    recurrence: Recurrence = Recurrence()
    compacted_at: int = 0  # if it was compacted, the position from which every head holds every token
    masked_from: int | None = None  # the first token whose keys and values do not follow from the tokens alone
    prompt_end: int = 0  # the prompt's length, until a step reaches it
    queries: tuple[np.ndarray, ...] = ()  # for each layer with full attention, the last ones that a policy will want
    started: bool = True  # False until its first step, while it may take a longer hit
    parts_at: int = 0  # where its prompt parts from the longest prefix that the attention layers had cached
    positions: Positions | None = None  # of the tokens held before `compacted_at`; older files do not have them
    turn: Turn | None = None
    reworked: int = 0  # the position before which exact tokens may have been rounded already

    @property
    def most_held(self) -> int:
        return self.length - min((each.dropped for group in self.holdings for each in group), default=self.length)

    @property
    def offered(self) -> int:
        return self.digests.size // DIGEST_BYTES - 1

    def digest_after(self, blocks: int) -> bytes:
        return self.digests.read(blocks * DIGEST_BYTES, (blocks + 1) * DIGEST_BYTES)

    def key_of(self, block: int, block_size: int) -> bytes:
        """That of a block which was offered."""
        return self.digest_after(block) + self.tokens_between(block * block_size, (block + 1) * block_size)

    def tokens_between(self, start: int, stop: int) -> bytes:
        return self.tokens.read(start * TOKEN_BYTES, stop * TOKEN_BYTES)


def as_tokens(arg: str, given: Any) -> bytes:
    """A private copy of one or more token ids."""
    if type(given) is list and len(given) == 1 and type(token := given[0]) is int and 0 <= token <= INT64_MAX:
        return token.to_bytes(TOKEN_BYTES, "little")  # decode's, for each sequence in each step
    exact = as_vector(arg, given)
    if not len(exact):
        raise InvalidArgumentError(arg, f"{arg} is empty, but must have at least one token")
    if exact.dtype != TOKEN:
        if (wide := (exact > INT64_MAX) | (exact < -INT64_MAX - 1)).any():
            raise refuse_first(arg, exact, wide, "a token must fit in 64 bits")
        exact = exact.astype(TOKEN)
    return exact.tobytes()

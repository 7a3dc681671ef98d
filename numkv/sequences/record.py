"""What is known of one sequence. A record is immutable, so a fork shares it and a change replaces it whole."""

from typing import Any, NamedTuple

import numpy as np

from numkv.checks.indices import as_vector, refuse_first
from numkv.checks.scalars import INT64_MAX
from numkv.core.errors import InvalidArgumentError

TOKEN = np.dtype("<i8")
TOKEN_BYTES = TOKEN.itemsize


class Record(NamedTuple):
    tokens: bytes  # those seen, and then the rest of the prompt
    digests: bytes  # the salt's, and one for each full block that was offered to the prefix index
    length: int = 0
    blocks: tuple[int, ...] = ()
    dropped: int = 0  # tokens seen but not stored: they left the window, or were compacted away
    compacted_at: int = 0  # the length at the last compaction, if there was one
    masked_from: int | None = None  # the first token whose keys and values do not follow from the tokens alone
    prompt_end: int = 0  # the prompt's length, until a step reaches it
    queries: tuple[np.ndarray, ...] = ()  # for each layer, the last ones seen that a policy will want

    @property
    def held(self) -> int:
        return self.length - self.dropped


def as_tokens(arg: str, given: Any) -> bytes:
    """A private copy of one or more token ids."""
    exact = as_vector(arg, given)
    if not len(exact):
        raise InvalidArgumentError(arg, f"{arg} is empty, but must have at least one token")
    if exact.dtype != TOKEN:
        if (wide := (exact > INT64_MAX) | (exact < -INT64_MAX - 1)).any():
            raise refuse_first(arg, exact, wide, "a token must fit in 64 bits")
        exact = exact.astype(TOKEN)
    return exact.tobytes()


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


def window_start(length: int, window: int | None) -> int:
    """The first position that the token after `length` others attends to."""
    return 0 if window is None else max(length - window + 1, 0)

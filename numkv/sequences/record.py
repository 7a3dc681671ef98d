"""What is known of one sequence. A record is immutable, so a fork shares it and a change replaces it whole."""

from typing import Any, NamedTuple

import numpy as np

from numkv.errors import InvalidArgumentError
from numkv.indices import as_vector, refuse_first
from numkv.scalars import INT64_MAX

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


def as_tokens(arg: str, given: Any, name: str | None = None) -> bytes:
    """A private copy of one or more token ids. Messages call them `name`, if they are only a part of `arg`."""
    name = name or arg
    try:
        exact = as_vector(name, given)
        if not len(exact):
            raise InvalidArgumentError(name, f"{name} is empty, but must have at least one token")
        if not np.can_cast(exact.dtype, TOKEN) and (wide := (exact > INT64_MAX) | (exact < -INT64_MAX - 1)).any():
            raise refuse_first(name, exact, wide, "a token must fit in 64 bits")
    except InvalidArgumentError as error:
        raise type(error)(arg, error.reason) from None
    return exact.astype(TOKEN, copy=False).tobytes()


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


def window_start(length: int, window: int | None) -> int:
    """The first position that the token after `length` others attends to."""
    return 0 if window is None else max(length - window + 1, 0)

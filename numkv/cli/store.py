"""`python -m numkv store`: print what a prefix store holds, or clear it."""

import sys

from numkv.core.errors import NumKVError
from numkv.sequences.store import prefix_store
from numkv.sequences.store.folder import INDEX
from numkv.sequences.store.index import DAMAGE_ERRORS, Index, Share


def _table(shares: list[Share]) -> str:
    total = Share("total", *(sum(column) for column in list(zip(*shares, strict=True))[1:]))
    rows = [("model", "tokens", "states", "MiB")] + [
        (model if model.isprintable() else repr(model), f"{tokens:,}", f"{states:,}", f"{nbytes / 2**20:,.1f}")
        for model, tokens, states, nbytes in shares + [total] * (len(shares) > 1)
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)


def main(folder: str, clear: bool) -> int:
    """The status is 1 if the store cannot be read or cleared, and 2 if the folder is no store."""
    try:
        found = prefix_store.as_folder(folder, create=False)
        if clear:
            prefix_store.clear(found)
        text = _table(shares) if (shares := Index(found).shares()) else f"{folder} holds no prefixes"
    except (NumKVError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, NumKVError) else 1
    except DAMAGE_ERRORS as error:
        print(f"error: the index of {folder} cannot be read: {error}; --clear replaces a damaged one", file=sys.stderr)
        return 1
    if not found.has(INDEX) and (files := len(found.entries())):
        print(f"error: {folder} has {files:,} entries, but no index; --clear removes them", file=sys.stderr)
        return 1
    print(text)
    return 0

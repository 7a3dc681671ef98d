"""What every contender is given, and the float64 result that it must match."""

import functools
import itertools
import math
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from rows import Work

FOLDER = Path(os.environ.get("NUMKV_RACE_DIR") or Path(__file__).resolve().parent.parent / "build" / "race")
DTYPES: dict[str, Any] = {"fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}


def _on_disk(function: Callable[[Work], np.ndarray]) -> Callable[[Work], np.ndarray]:
    """Worked out once for all processes and runs, and again when this file changes."""

    @functools.wraps(function)
    def mapped(work: Work) -> np.ndarray:
        shape = work.phase, work.new, work.lengths, work.heads, work.kv_heads, work.head_dim
        path = FOLDER / f"{function.__name__}-{zlib.crc32(repr(shape).encode() + Path(__file__).read_bytes()):08x}.npy"
        if not path.exists():
            FOLDER.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(f".{os.getpid()}.npy")
            np.save(partial, function(work))
            partial.replace(path)
        return np.asarray(np.load(path, mmap_mode="r"))

    return mapped


@_on_disk
def _normals(work: Work) -> np.ndarray:
    rows = len(work.lengths) * work.new * work.heads + 2 * sum(work.lengths) * work.kv_heads
    values = np.random.default_rng(0).standard_normal((rows, work.head_dim), np.float32)
    values[np.abs(values) < 2**-14] = 0
    return values.astype(ml_dtypes.bfloat16).astype(np.float32)


def draw(work: Work) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Read-only float32 queries `[B, new, H, D]`, and keys and values `[tokens, G, D]`, exact in 16 bits too."""
    query, rest = np.split(_normals(work), [len(work.lengths) * work.new * work.heads])
    key, value = rest.reshape(2, -1, work.kv_heads, work.head_dim)
    return query.reshape(-1, work.new, work.heads, work.head_dim), key, value


def is_new(work: Work) -> np.ndarray:
    """Which of the tokens belong to the timed step."""
    return np.concatenate([np.arange(length) >= length - work.new for length in work.lengths])


def causal_mask(new: int, total: int) -> np.ndarray:
    """Additive `[new, total]`, aligned bottom right."""
    return np.triu(np.full((new, total), -np.inf, np.float32), total - new + 1)


@_on_disk
def expected(work: Work) -> np.ndarray:
    """Attention's output `[T, H, D]`, or a write's new keys and values `[2, T, G, D]`."""
    query, key, value = draw(work)
    if work.phase == "write":
        return np.stack([key[-work.new :], value[-work.new :]])
    out = np.empty(query.shape)
    for sequence, (length, end) in enumerate(zip(work.lengths, np.cumsum(work.lengths), strict=True)):
        mask = causal_mask(work.new, length)
        for head in range(work.heads):
            rows = np.s_[end - length : end, head // (work.heads // work.kv_heads)]
            scores = query[sequence, :, head].astype(np.float64) @ key[rows].T / math.sqrt(work.head_dim) + mask
            weights = np.exp(scores - scores.max(1, keepdims=True))
            out[sequence, :, head] = weights @ value[rows] / weights.sum(1, keepdims=True)
    return out.reshape(-1, work.heads, work.head_dim)


def worst_token_error(got: np.ndarray, want: np.ndarray) -> float:
    difference = np.asarray(got).astype(np.float64) - want
    return float(np.sqrt((difference**2).sum((-1, -2)) / (want**2).sum((-1, -2))).max())


def paging(work: Work, block_size: int) -> tuple[np.ndarray, np.ndarray, int]:
    """A shuffled block table `[B, max_blocks]`, the slot of every token, and the number of blocks."""
    counts = [-(-length // block_size) for length in work.lengths]
    shares = np.split(np.random.default_rng(1).permutation(sum(counts)), np.cumsum(counts)[:-1])
    table = np.zeros((len(counts), max(counts)), np.int32)
    slots = []
    for row, blocks, length in zip(table, shares, work.lengths, strict=True):
        row[: len(blocks)] = blocks
        slots.append((blocks[:, None] * block_size + np.arange(block_size)).ravel()[:length])
    return table, np.concatenate(slots), sum(counts)


def dense_groups(work: Work) -> Iterator[tuple[np.ndarray, ...]]:
    """For unpaged peers: queries `[b, new, H, D]`, keys and values `[b, length, G, D]` for each run of one length."""
    query, key, value = draw(work)
    sequence = token = 0
    for length, same in itertools.groupby(work.lengths):
        count = len(list(same))
        rows = (x[token : token + count * length].reshape(count, length, *x.shape[1:]) for x in (key, value))
        yield query[sequence : sequence + count], *rows
        sequence, token = sequence + count, token + count * length

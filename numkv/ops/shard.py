"""Dividing attention heads among tensor-parallel ranks."""

from numkv.checks.scalars import as_integer, as_size
from numkv.core.errors import BoundsError, ShapeError


def shard_heads(num_heads: int, num_kv_heads: int, rank: int, world_size: int) -> tuple[slice, slice]:
    """The query heads and the KV heads of one rank, as two slices. Where ranks outnumber KV heads, they share one.

    >>> shard_heads(32, 8, rank=1, world_size=4)
    (slice(8, 16, None), slice(2, 4, None))
    """
    heads, kv_heads = as_size("num_heads", num_heads), as_size("num_kv_heads", num_kv_heads)
    rank, ranks = as_integer("rank", rank), as_size("world_size", world_size)
    if heads % kv_heads:
        raise ShapeError("num_heads", f"num_heads is {heads}, but must be a multiple of num_kv_heads, {kv_heads}")
    if not 0 <= rank < ranks:
        raise BoundsError("rank", f"rank is {rank}, but there are ranks 0 to {ranks - 1}")
    if heads % ranks or (kv_heads % ranks and ranks % kv_heads):
        allowed = f"must divide the {heads} query heads, and divide or be a multiple of the {kv_heads} KV heads"
        raise ShapeError("world_size", f"world_size is {ranks}, but {allowed}")
    own, first_kv = heads // ranks, rank * kv_heads // ranks
    return slice(rank * own, (rank + 1) * own), slice(first_kv, first_kv + max(kv_heads // ranks, 1))

import numpy as np
import pytest
from support.values import normal

import numkv
from numkv import reference

SPLITS = [(32, 8, 1), (32, 8, 2), (32, 8, 8), (32, 8, 16), (32, 8, 32), (14, 2, 2), (12, 1, 3), (6, 6, 3), (12, 2, 6)]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((32, 8, 0, 1), (slice(0, 32), slice(0, 8))),
        ((32, 8, 1, 4), (slice(8, 16), slice(2, 4))),
        ((32, 2, 3, 8), (slice(12, 16), slice(0, 1))),
        ((32, 2, 4, 8), (slice(16, 20), slice(1, 2))),
        (tuple(np.int32([32, 8, 1, 4])), (slice(8, 16), slice(2, 4))),
    ],
)
def test_shards_are_contiguous_and_spare_ranks_share_a_kv_head(arguments, expected):
    assert numkv.shard_heads(*arguments) == expected
    assert reference.shard_heads(*arguments) == expected


@pytest.mark.parametrize(("num_heads", "num_kv_heads", "world_size"), SPLITS)
def test_attention_by_shards_equals_attention_over_all_heads(rng, num_heads, num_kv_heads, world_size):
    query = normal(rng, (1, num_heads, 2, 4))
    key, value = normal(rng, (2, 1, num_kv_heads, 3, 4))
    shards = [numkv.shard_heads(num_heads, num_kv_heads, rank, world_size) for rank in range(world_size)]
    assert shards == [reference.shard_heads(num_heads, num_kv_heads, rank, world_size) for rank in range(world_size)]
    parts = [reference.attention(query[:, heads], key[:, kv_heads], value[:, kv_heads]) for heads, kv_heads in shards]
    np.testing.assert_allclose(np.concatenate(parts, axis=1), reference.attention(query, key, value), atol=1e-13)

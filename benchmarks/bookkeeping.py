"""Operations that run no kernel."""

import numkv

from .common import BLOCK_SIZE, HEAD_DIM, HEADS, KV_HEADS, shuffled


class Batch:
    params = ([1, 64],)
    param_names = ("sequences",)

    def setup(self, sequences):
        self.tables = shuffled(sequences * 128).reshape(sequences, 128)
        self.lengths = [128 * BLOCK_SIZE] * sequences

    def time_batch(self, sequences):
        # Slots are worked out on first use, and every step uses them.
        return numkv.Batch(self.tables, self.lengths, block_size=BLOCK_SIZE).slot_mapping


class Allocate:
    def setup(self):
        self.time_allocate()

    def time_allocate(self):
        numkv.PagedCache.allocate(1024, BLOCK_SIZE, KV_HEADS, HEAD_DIM)


def time_shard_heads():
    numkv.shard_heads(HEADS, KV_HEADS, 3, 4)

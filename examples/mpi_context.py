"""Context parallelism: one long sequence with its keys and values divided among MPI ranks.

    pip install '.[mpi]'
    mpiexec -n 2 python examples/mpi_context.py

Blocks are dealt to the ranks in turn, so their shares stay even as the sequence grows. Each rank attends over its
share, and `merge_attention` joins the results; keys and values never travel. The tokens are random.
With several ranks on a machine, give each its share of NUMBA_NUM_THREADS.
"""

import argparse
import sys

import numpy as np

import numkv

try:
    from mpi4py import MPI
except ImportError:
    sys.exit("This example needs MPI: pip install '.[mpi]'")

HEADS, KV_HEADS, HEAD_DIM, BLOCK_SIZE, CHUNK, DECODE_STEPS = 8, 2, 64, 16, 256, 8


class Shard:
    def __init__(self, world: MPI.Comm, tokens: int) -> None:
        self.world = world
        self.positions = np.empty(0, np.int64)  # in the whole sequence, of the token in each slot
        self.cache = numkv.PagedCache.allocate(-(-tokens // (BLOCK_SIZE * world.size)), BLOCK_SIZE, KV_HEADS, HEAD_DIM)

    def _gather(self, part: np.ndarray) -> np.ndarray:
        parts = np.empty((self.world.size, *part.shape), part.dtype)
        self.world.Allgather(part, parts)
        return parts

    def attend(self, query: np.ndarray, key: np.ndarray, value: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Every rank is given the same new tokens `[T, heads, HEAD_DIM]`, and returns the same result."""
        own = positions // BLOCK_SIZE % self.world.size == self.world.rank
        numkv.write_kv(key[own], value[own], self.cache, len(self.positions) + np.arange(own.sum()))
        self.positions = np.append(self.positions, positions[own])

        # A slot here is not a position, so a mask takes the place of `causal`. A single new token sees every key.
        mask = self.positions <= positions[:, None, None] if len(positions) > 1 else None
        table = range(self.cache.num_blocks)
        batch = numkv.Batch([table], [len(self.positions)], [len(positions)], block_size=BLOCK_SIZE)
        out, lse = numkv.paged_attention(query, self.cache, batch, causal=False, mask=mask, return_lse=True)
        # A query that sees no key on some rank has an lse of -inf there, which counts for nothing.
        return numkv.merge_attention(self._gather(out), self._gather(lse))[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--prompt", type=int, default=8192, help="its tokens")
    parser.add_argument("--save", metavar="FILE", help="every token's output, as .npy")
    options = parser.parse_args()
    if options.prompt < 1:
        parser.error(f"--prompt is {options.prompt}, but must be at least 1")
    world, tokens = MPI.COMM_WORLD, options.prompt + DECODE_STEPS
    shard, rng, outputs = Shard(world, tokens), np.random.default_rng(0), []

    ends = [*range(CHUNK, options.prompt, CHUNK), *range(options.prompt, tokens)]  # chunks, then a token at a time
    for positions in np.split(np.arange(tokens), ends):
        qkv = rng.standard_normal((len(positions), HEADS + 2 * KV_HEADS, HEAD_DIM), np.float32)
        outputs.append(shard.attend(*np.split(qkv, [HEADS, HEADS + KV_HEADS], axis=1), positions))

    held = world.gather(len(shard.positions))
    if world.rank == 0:
        print(f"Tokens on each rank: {held}\nThe last token's output begins {outputs[-1][-1, 0, :4].round(4)}")
        if options.save:
            np.save(options.save, np.concatenate(outputs))


if __name__ == "__main__":
    main()

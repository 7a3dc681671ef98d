"""Tensor parallelism: one attention layer with its heads, and so its cache, divided among MPI ranks.

    pip install '.[mpi]'
    mpiexec -n 2 python examples/mpi_heads.py

Each rank projects, stores and attends over its own heads only. One sum over the ranks gives the layer's output.
The weights and the tokens are random. With several ranks on a machine, give each its share of NUMBA_NUM_THREADS.
"""

import argparse
import sys

import numpy as np

import numkv

try:
    from mpi4py import MPI
except ImportError:
    sys.exit("This example needs MPI: pip install '.[mpi]'")

WIDTH, HEAD_DIM, BLOCK_SIZE, DECODE_STEPS = 512, 64, 16, 8


def head_weights(seed: int, heads: slice) -> np.ndarray:
    """`[heads, HEAD_DIM, WIDTH]`. A real rank would read just this slice of the checkpoint."""
    generators = (np.random.default_rng([seed, head]) for head in range(heads.start, heads.stop))
    return np.stack([rng.standard_normal((HEAD_DIM, WIDTH), np.float32) for rng in generators]) * WIDTH**-0.5


class Shard:
    def __init__(self, world: MPI.Comm, heads: int, kv_heads: int, tokens: int) -> None:
        own, own_kv = numkv.shard_heads(heads, kv_heads, world.rank, world.size)
        self.world = world
        self.projections = head_weights(0, own), head_weights(1, own_kv), head_weights(2, own_kv)
        self.output = head_weights(3, own)
        blocks = -(-tokens // BLOCK_SIZE)
        self.cache = numkv.PagedCache.allocate(blocks, BLOCK_SIZE, own_kv.stop - own_kv.start, HEAD_DIM)

    def attend(self, hidden: np.ndarray, batch: numkv.Batch) -> np.ndarray:
        """`hidden` and the result are `[tokens, WIDTH]`, the same on every rank, and so is `batch`."""
        query, key, value = (np.tensordot(hidden, weights, (1, 2)) for weights in self.projections)
        numkv.write_kv(key, value, self.cache, batch)
        out = np.tensordot(numkv.paged_attention(query, self.cache, batch), self.output, 2)
        self.world.Allreduce(MPI.IN_PLACE, out)
        return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument("--kv-heads", type=int, default=2, help="ranks share one if they outnumber these")
    parser.add_argument("--prompt", type=int, default=1024, help="its tokens")
    parser.add_argument("--save", metavar="FILE", help="every token's output, as .npy")
    options = parser.parse_args()
    if options.prompt < 1:
        parser.error(f"--prompt is {options.prompt}, but must be at least 1")
    world, tokens = MPI.COMM_WORLD, options.prompt + DECODE_STEPS
    try:
        shard = Shard(world, options.heads, options.kv_heads, tokens)
    except numkv.InvalidArgumentError as error:  # Every rank raises it, so none is left waiting.
        sys.exit(str(error))

    hidden = np.random.default_rng(0).standard_normal((tokens, WIDTH), np.float32)
    outputs, start = [], 0
    for end in range(options.prompt, tokens + 1):  # the prompt, then a token at a time
        batch = numkv.Batch([range(shard.cache.num_blocks)], [end], [end - start], block_size=BLOCK_SIZE)
        outputs.append(shard.attend(hidden[start:end], batch))
        start = end

    held = world.gather(shard.cache.nbytes)
    if world.rank == 0:
        print(f"Cache bytes on each rank: {held}\nThe last token's output begins {outputs[-1][-1, :4].round(4)}")
        if options.save:
            np.save(options.save, np.concatenate(outputs))


if __name__ == "__main__":
    main()

"""The steps and zeros of int4 in decode, on their way from the cache to the lanes that hold their codes.

Each lane of `locate` loads those of its own token, and deals them out in float16 through a table in shared memory,
which has a row for each lane.
"""

from numkv.core.formats import GROUP
from numkv.cuda.attention.job import VALUE_LANE, Job, Piece, Side, Slot, locate_groups, or_zeros
from numkv.cuda.attention.terms import narrow_groups
from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.jit import device
from numkv.cuda.compiler.loops import unroll
from numkv.cuda.compiler.scalars import i32, u32
from numkv.cuda.compiler.tiles import Tile, tile
from numkv.cuda.formats.codecs import Words
from numkv.cuda.formats.packs import halves_of_both_packs, transposed
from numkv.cuda.formats.rows import VECTOR_BYTES


def table_pitch(groups: int) -> int:
    """An odd number of words, which spreads a column over the banks."""
    return 4 * (groups | 1)


_table_pitch = device(table_pitch)


@device
def _are_adjacent(side: Side, count: int) -> bool:
    """Whether a token has no groups, or else `count` adjacent ones. The host has seen that they are aligned."""
    return (side.groups.address == 0) | ((side.width == count * GROUP) & (side.groups.channel_stride == 4))


@device
def _in_vectors(job: Job, count: int) -> bool:
    return (count <= 8) & _are_adjacent(job.keys, count) & _are_adjacent(job.values, count)


@device
def _place(groups: Tile, first: int, words: Words) -> None:
    for i in unroll(len(words)):
        groups[first + i, 0] = words[i]


@device
def fetch_groups(job: Job, piece: Piece, slot: Slot, groups: Tile) -> None:
    """Into `groups[:, 0]`. Eight of them are a sector, whose halves two lanes load and `post_groups` then trades."""
    side = job.keys if ptx.lane_index() < VALUE_LANE else job.values
    count, row = len(groups[()]), locate_groups(job, piece, slot)
    if not _in_vectors(job, count):
        for i in unroll(count):
            wanted = (row != 0) & (i32(i * GROUP) < side.width)
            groups[i, 0] = ptx.load32_nc(or_zeros(job, row + i * side.groups.channel_stride, wanted))
    elif count == 2:
        _place(groups, 0, ptx.load64_nc(or_zeros(job, row, row != 0)))
    elif count == 4:
        _place(groups, 0, ptx.load128_nc(or_zeros(job, row, row != 0)))
    else:
        halves = halves_of_both_packs(row)
        for i in unroll(2):
            _place(groups, 4 * i, ptx.load128_nc(or_zeros(job, halves[i], halves[i] > VECTOR_BYTES)))


@device
def post_groups(job: Job, groups: Tile, table: int) -> float:
    """Gives the unit that the token's groups were divided by."""
    count = len(groups[()])
    if count == 8 and _in_vectors(job, count):
        halves = tile(2, 4, u32(0))
        for i in unroll(8):
            halves[i >> 2, i & 3] = groups[i, 0]
        first, second = transposed(halves[0], halves[1])
        _place(groups, 0, first + second)
    unit = narrow_groups(groups, 0, 0)
    ptx.sync_warp()
    for i in unroll(count):
        ptx.shared_store32(table + ptx.lane_index() * _table_pitch(count) + 4 * i, groups[i, 0])
    ptx.sync_warp()
    return unit

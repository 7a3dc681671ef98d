"""The steps and zeros of int4 in decode, on their way from the cache to the lanes that hold their codes.

A warp loads those of 16 tokens side by side, and deals them out through a table in shared memory. It has a row for
each lane of `locate`: the token's groups in float16, and then the unit that they were divided by.
"""

from typing import Any, NamedTuple

from numkv.cuda import ptx
from numkv.cuda.attention.job import VALUE_LANE, Job, Side, Tile, address_from, or_zeros
from numkv.cuda.attention.softmax import max_of_lanes
from numkv.cuda.attention.terms import group_in_float16, size_of_group, unit_and_inverse
from numkv.cuda.jit import WARP, device, unroll
from numkv.formats import GROUP


class Dealer(NamedTuple):
    table_bytes: int
    loads: int
    fetch: Any
    post: Any
    group_of: Any
    unit_of: Any


def dealer(dim: int) -> Dealer:
    groups = dim // GROUP
    pitch, group_bits, tokens_at_once = 4 * (groups + 1), groups.bit_length() - 1, WARP // groups
    loads = VALUE_LANE // tokens_at_once

    @device
    def fetch(job: Job, side: Side, located: int, first_lane: int, words: Tile) -> None:
        token, group = ptx.divmod32(ptx.lane_index(), groups)
        for i in unroll(loads):
            row = address_from(located, first_lane + i * tokens_at_once + token)
            wanted = (row != 0) & (group * GROUP < side.width)
            words[i] = ptx.load32_nc(or_zeros(job, row + group * side.groups.channel_stride, wanted))

    @device
    def post(words: Tile, table: int, first_lane: int) -> None:
        token, group = ptx.divmod32(ptx.lane_index(), groups)
        for i in unroll(loads):
            row = table + (first_lane + i * tokens_at_once + token) * pitch
            unit, inverse = unit_and_inverse(max_of_lanes(size_of_group(words[i]), group_bits))
            ptx.shared_store32(row + group * 4, group_in_float16(words[i], inverse))
            if group == 0:
                ptx.shared_store_f32(row + groups * 4, unit)

    @device
    def group_of(table: int, lane: int, channel: int) -> int:
        return ptx.shared_load32(table + lane * pitch + ptx.divmod32(channel, GROUP)[0] * 4)

    @device
    def unit_of(table: int, lane: int) -> float:
        return ptx.shared_load_f32(table + lane * pitch + groups * 4)

    return Dealer(WARP * pitch, loads, fetch, post, group_of, unit_of)

"""Every kernel that a public call can launch."""

from numkv.cuda import attention
from numkv.cuda.blocks import copy_planes
from numkv.cuda.convert import converter
from numkv.cuda.int4 import int4_converter
from numkv.cuda.jit import Kernel
from numkv.cuda.merge import merger
from numkv.cuda.packs import PACKS
from numkv.cuda.rope import rotator
from numkv.cuda.transfer import copy_tokens
from numkv.cuda.transform import transform_rows


def variants() -> list[Kernel]:
    by_pack = [factory(pack) for factory in (converter, int4_converter, rotator, merger) for pack in PACKS]
    return [copy_tokens, copy_planes, transform_rows, *by_pack, *attention.variants()]

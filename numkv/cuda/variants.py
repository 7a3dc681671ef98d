"""Every kernel that a public call can launch."""

from collections.abc import Collection

from numkv.cuda import attention
from numkv.cuda.blocks import copy_planes
from numkv.cuda.convert import converter
from numkv.cuda.jit import Kernel
from numkv.cuda.merge import merger
from numkv.cuda.packs import PACKS
from numkv.cuda.rope import rotator
from numkv.cuda.transfer import copy_tokens
from numkv.cuda.transform import transform_rows
from numkv.formats import CACHE_FORMATS, Format


def variants(capability: tuple[int, int], formats: Collection[Format] = CACHE_FORMATS.values()) -> list[Kernel]:
    """For one of `driver.ARCHITECTURES`. Attention has kernels of its own for each of `formats`."""
    by_pack = [factory(pack) for factory in (rotator, merger) for pack in PACKS]
    return [
        copy_tokens,
        converter(False),
        converter(True),
        copy_planes,
        transform_rows,
        *by_pack,
        *attention.variants(capability, formats),
    ]

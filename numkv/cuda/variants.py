"""Every kernel that a public call can launch."""

from collections.abc import Collection

from numkv.core.formats import Format
from numkv.cuda import attention
from numkv.cuda.compiler.jit import Kernel
from numkv.cuda.formats.packs import PACKS
from numkv.cuda.kernels.blocks import copy_planes
from numkv.cuda.kernels.convert import converter
from numkv.cuda.kernels.merge import merger
from numkv.cuda.kernels.rope import rotator
from numkv.cuda.kernels.tiles import round_tiles, widen_tiles
from numkv.cuda.kernels.transfer import copy_tokens
from numkv.cuda.kernels.transform import transform_rows


def variants(capability: tuple[int, int], formats: Collection[Format] = attention.FORMATS) -> list[Kernel]:
    """For one of `driver.ARCHITECTURES`. Attention has kernels of its own for each of `formats`."""
    by_pack = [factory(pack) for factory in (rotator, merger) for pack in PACKS]
    return [
        copy_tokens,
        converter(False),
        converter(True),
        copy_planes,
        round_tiles,
        widen_tiles,
        transform_rows,
        *by_pack,
        *attention.variants(capability, formats),
    ]

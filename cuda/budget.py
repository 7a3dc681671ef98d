"""How many instructions writes and decode execute for each byte that they must move, and how many they may."""

from collections.abc import Iterator
from typing import NamedTuple

from sass import pinned, plain_path
from support.ptx import assemble

from numkv.core.formats import CACHE_FORMATS, FLOAT16, GROUP, TILE, Format
from numkv.cuda.attention import FAST_DIMS, decode, prefill
from numkv.cuda.compiler.jit import WARP, Kernel
from numkv.cuda.formats.codes import code_of
from numkv.cuda.formats.rows import VECTOR_BYTES
from numkv.cuda.formats.runs import RUN
from numkv.cuda.kernels import convert
from numkv.cuda.kernels.transfer import TOKENS, copy_tokens

# An H100 SXM's 132 multiprocessors each issue 4 warps' instructions a cycle, at 1.98 GHz. Its memory gives 3.35 TB/s.
BUDGET = 132 * 4 * WARP * 1.98e9 / (0.8 * 3.35e12)
_WRITTEN_DIM = 128


class Cost(NamedTuple):
    name: str
    instructions: int
    nbytes: float

    @property
    def per_byte(self) -> float:
        return self.instructions / self.nbytes

    def __str__(self) -> str:
        return f"{self.name:<44} {self.instructions:12} {self.nbytes:8.0f} {self.per_byte:20.1f} {BUDGET:7.1f}"


def _row_bytes(stored: Format, dim: int, *, dynamic: bool = True) -> float:
    scales = dim / GROUP if stored.grouped else dim / TILE if stored.by_channel else stored.quantised
    return dim * stored.bits / 8 + 4 * scales * dynamic


def _token_bytes(keys: Format, values: Format, dim: int) -> float:
    """Beside keys that are scaled by channel, a whole value shares a scale, or a step and a zero."""
    return _row_bytes(keys, dim) + (dim * values.bits / 8 + 4 if keys.by_channel else _row_bytes(values, dim))


def _write_costs(kernel: Kernel, text: str) -> Iterator[Cost]:
    """From float16, which brings the fewest bytes. A copy of the kernel has the formats of each write as constants."""
    for stored in CACHE_FORMATS.values():
        if stored is FLOAT16 or kernel is not convert.converter(stored.grouped):
            continue
        for dynamic in (True, False) if stored.quantised else (False,):
            measured = convert.BY_GROUP if stored.grouped else convert.MEASURE_AND_QUANTISE
            fields = {
                "channels": _WRITTEN_DIM,
                "in_vectors": 1,
                "source.rows.format": code_of(FLOAT16),
                "target.rows.format": code_of(stored),
                "target.slots": 4096,  # Any address, so that the slot is loaded.
                "scaling": measured if dynamic else convert.QUANTISE if stored.quantised else convert.UNSCALED,
            }
            path = plain_path(assemble(pinned(text, kernel, fields), disassemble=True).sass)
            row = _row_bytes(FLOAT16, _WRITTEN_DIM) + _row_bytes(stored, _WRITTEN_DIM, dynamic=dynamic)
            name = f"write to {stored.name}" + ", static scale" * (stored.quantised and not dynamic)
            yield Cost(name, len(path), row * RUN / _WRITTEN_DIM)


def costs(kernel: Kernel, text: str, sass: str) -> Iterator[Cost]:
    """None, for a kernel that is not meant to run at the speed of memory."""
    yield from _write_costs(kernel, text)
    if kernel is copy_tokens:
        yield Cost("write of the same format", len(plain_path(sass)), 2 * TOKENS * VECTOR_BYTES)
    for stored in prefill.FORMATS:
        for dim, tiling in prefill.TILINGS.items():
            if tiling.latent_dim and kernel is prefill.prefill(stored, dim):  # It decodes too.
                yield Cost(kernel.name, len(plain_path(sass)), tiling.keys * _row_bytes(stored, dim) / kernel.threads)
    for dim, value_dim in FAST_DIMS:
        for keys, values in decode.pairs(dim):
            if kernel is decode.decode(keys, values, dim, value_dim):
                token = _row_bytes(keys, dim) if dim > value_dim else _token_bytes(keys, values, dim)  # If latent.
                yield Cost(kernel.name, len(plain_path(sass)), decode.STEP * token / WARP)

"""OpenVINO's CPU PagedAttention, a private operator of 28 inputs in 2026.5, which also writes the new tokens.

float32 and bfloat16 compute in the cache's type; float16 and int8 (its default u8 cache) in float32 unless told.
"""

from typing import Any

import numpy as np
import openvino as ov
from inputs import DTYPES, draw, is_new, paging
from openvino.op import Constant, _PagedAttentionExtension
from openvino.opset13 import parameter
from rows import THREADS, Work

from contenders import Case, aligned, rotate, zeros

BLOCK_SIZE = 32
_TYPES = {"fp32": ov.Type.f32, "fp16": ov.Type.f16, "bf16": ov.Type.bf16, "int8": ov.Type.u8}
_KEY_CACHE, _VALUE_CACHE = 3, 4
_core = ov.Core()
VERSION = _core.get_versions("CPU")["CPU"].build_number


def _compile(work: Work, io: Any, stored: Any) -> Any:
    f32, i32 = ov.Type.f32, ov.Type.i32

    def absent(*kinds: Any) -> list[Any]:
        return [Constant(ov.Tensor(kind, [0])) for kind in kinds]

    def scalar(value: float, dtype: Any = np.int32) -> Any:
        return Constant(np.array(value, dtype))

    heads = {"q": work.heads, "k": work.kv_heads, "v": work.kv_heads}
    inputs = [parameter([-1, count * work.head_dim], io, name=name) for name, count in heads.items()]
    inputs += [parameter([-1] * 4, ov.Type.dynamic, name=name) for name in ("key_cache.0", "value_cache.0")]
    inputs += [parameter([-1], i32, name=name) for name in ("past", "starts", "blocks", "block_starts")]
    constants = [scalar(work.head_dim**-0.5, np.float32), scalar(0), *absent(f32)]  # scale, window, ALiBi
    constants += [scalar(max(work.lengths)), *absent(i32, i32, i32, f32)]  # longest, score window, cache rotation
    constants += [*absent(f32), scalar(64), scalar(8), *absent(io)]  # XAttention, sinks
    constants += [scalar(0), *absent(i32, i32, i32)]  # adaptive R-KV
    constants += absent(i32, ov.Type.u8, i32)  # token types, bias between queries
    node = _PagedAttentionExtension([each.output(0) for each in inputs + constants])
    for side in "kv":
        node.get_rt_info()[f"num_{side}_heads"] = work.kv_heads
        node.get_rt_info()[f"{side}_head_size"] = work.head_dim
    settings = {"INFERENCE_NUM_THREADS": THREADS, "INFERENCE_PRECISION_HINT": io, "KV_CACHE_PRECISION": stored}
    return _core.compile_model(ov.Model([node.output(0)], inputs), "CPU", settings)


class _Operator:
    def __init__(self, work: Work, dtype: str, compute: str) -> None:
        self.model = _compile(work, _TYPES[compute], _TYPES[dtype])
        self.request = self.model.create_infer_request()
        self._compute = compute
        self._wrapped: list[np.ndarray] = []  # Tensors do not keep their memory alive.

    def wrap(self, array: np.ndarray, kind: Any) -> Any:
        self._wrapped.append(array)
        return ov.Tensor(array.view(np.float16) if array.itemsize == 2 else array, ov.Shape(array.shape), kind)

    def feed(self, rows: tuple[np.ndarray, ...], past: np.ndarray, new: np.ndarray, blocks: np.ndarray) -> None:
        """`rows` are the queries, keys and values; `blocks` those of each sequence, end to end."""
        for name, x in zip("qkv", rows, strict=True):
            flat = aligned(x.reshape(len(x), -1), DTYPES[self._compute])
            self.request.set_tensor(name, self.wrap(flat, _TYPES[self._compute]))
        block_starts = np.r_[0, np.cumsum(-(-(past + new) // BLOCK_SIZE))]
        indices = {"past": past, "starts": np.r_[0, new.cumsum()], "block_starts": block_starts, "blocks": blocks}
        for name, x in indices.items():
            self.request.set_tensor(name, self.wrap(x.astype(np.int32), ov.Type.i32))


def _fill(work: Work, dtype: str, compute: str, caches: list[np.ndarray]) -> None:
    """Store the tokens before the step."""
    old = ~is_new(work)
    slots = paging(work, BLOCK_SIZE)[1][old]
    key, value = (x[old] for x in draw(work)[1:])
    if dtype != "int8":
        for cache, rows in zip(caches, (key, value), strict=True):
            cache[slots // BLOCK_SIZE, :, slots % BLOCK_SIZE] = rows
    elif len(slots):  # The layout is private, so the operator writes it. A sequence for each block costs least.
        operator = _Operator(work, dtype, compute)
        starts = np.flatnonzero(slots % BLOCK_SIZE == 0)
        query = np.zeros((len(slots), work.heads, work.head_dim), np.float32)
        operator.feed((query, key, value), 0 * starts, np.diff(starts, append=len(slots)), slots[starts] // BLOCK_SIZE)
        for port, cache in zip((_KEY_CACHE, _VALUE_CACHE), caches, strict=True):
            operator.request.set_input_tensor(port, operator.wrap(cache, _TYPES[dtype]))
        operator.request.infer(share_outputs=True)


def prepare(work: Work, dtype: str, compute: str = "fp32") -> Case:
    compute = "bf16" if dtype == "bf16" else compute
    operator = _Operator(work, dtype, compute)
    _, slots, blocks = paging(work, BLOCK_SIZE)
    caches = []
    for port in (_KEY_CACHE, _VALUE_CACHE):
        block = [size.get_length() for size in list(operator.model.inputs[port].partial_shape)[1:]]
        caches.append(zeros((work.copies(dtype), blocks, *block), DTYPES.get(dtype, np.uint8)))
    _fill(work, dtype, compute, [copies[0] for copies in caches])
    for copies in caches:
        copies[1:] = copies[0]
    following = rotate([operator.wrap(x, _TYPES[dtype]) for x in pair] for pair in zip(*caches, strict=True))

    (query, key, value), new, lengths = draw(work), is_new(work), np.array(work.lengths)
    rows = query.reshape(-1, work.heads, work.head_dim), key[new], value[new]
    operator.feed(
        rows, lengths - work.new, np.full_like(lengths, work.new), slots[slots % BLOCK_SIZE == 0] // BLOCK_SIZE
    )
    request = operator.request

    def attend() -> None:
        keys, values = following()
        request.set_input_tensor(_KEY_CACHE, keys)
        request.set_input_tensor(_VALUE_CACHE, values)
        request.infer(share_outputs=True)

    def read() -> np.ndarray:  # Naming `operator` keeps its arrays alive as long as the case.
        return operator.request.get_output_tensor().data.view(DTYPES[compute]).reshape(-1, work.heads, work.head_dim)

    return Case(attend, read)

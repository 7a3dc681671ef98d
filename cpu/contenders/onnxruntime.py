"""ONNX Runtime: GroupQueryAttention and TensorScatter, with past and present bound to one buffer.

GroupQueryAttention also writes the new tokens. int8 is a cache with one scale, under float32 queries.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime as ort
from inputs import DTYPES, dense_groups, draw
from onnx import helper
from rows import THREADS, Work

from contenders import Case, replicate, rotate

VERSION = ort.__version__
_INT8_SCALE = np.float32(5.5 / 127)
ort.disable_telemetry_events()
ort.set_global_thread_pool_sizes(THREADS, 1)  # A row may have two sessions, whose own pools would both spin.

Arrays = dict[str, np.ndarray]


def _bind(nodes: list[Any], feeds: list[Arrays], results: list[Arrays]) -> tuple[Callable[..., None], Callable]:
    """A session's run function, and a source of its bindings: one for each of `feeds` and `results` in turn."""

    def describe(arrays: Arrays) -> list[Any]:
        return [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]

    model = helper.make_model(
        helper.make_graph(nodes, "peer", describe(feeds[0]), describe(results[0])),
        ir_version=10,
        opset_imports=[helper.make_opsetid("", 24), helper.make_opsetid("com.microsoft", 1)],
    )
    options = ort.SessionOptions()
    options.use_per_session_threads = False
    options.log_severity_level = 3
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    bindings = []
    for pair in zip(feeds, results, strict=True):
        binding = session.io_binding()
        binding.keep_alive = pair
        for bind, arrays in zip((binding.bind_input, binding.bind_output), pair, strict=True):
            for name, x in arrays.items():
                bind(name, "cpu", 0, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape, x.ctypes.data)
        bindings.append(binding)
    return session.run_with_iobinding, rotate(bindings)


def prepare(work: Work, dtype: str) -> Case:
    return _write(work, dtype) if work.phase == "write" else _attention(work, dtype)


def _write(work: Work, dtype: str) -> Case:
    key, value = (replicate(x[-work.new :].astype(DTYPES[dtype]), 1) for x in draw(work)[1:])
    caches = replicate(np.zeros((2, 1, work.lengths[0], work.kv_heads, work.head_dim), key.dtype), work.copies(dtype))
    at = np.array([work.lengths[0] - work.new], np.int64)
    run, following = _bind(
        [helper.make_node("TensorScatter", [f"past_{x}", x, "at"], [f"present_{x}"], axis=1) for x in "kv"],
        [{"past_k": keys, "past_v": values, "k": key, "v": value, "at": at} for keys, values in caches],
        [{"present_k": keys, "present_v": values} for keys, values in caches],
    )
    return Case(lambda: run(following()), lambda: caches[0, :, 0, -work.new :])


def _attention_node(work: Work, quantised: bool) -> Any:
    names = ["q", "k", "v", "past_k", "past_v", "last", "total"]
    attributes: dict[str, Any] = {"num_heads": work.heads, "kv_num_heads": work.kv_heads}
    if quantised:
        names += [""] * 5 + ["scale", "scale"]
        attributes.update(k_quant_type="PER_TENSOR", v_quant_type="PER_TENSOR", kv_cache_bit_width=8)
    outputs = ["out", "present_k", "present_v"]
    return helper.make_node("GroupQueryAttention", names, outputs, domain="com.microsoft", **attributes)


def _attention(work: Work, dtype: str) -> Case:
    quantised = dtype == "int8"
    io = DTYPES.get(dtype, np.float32)
    calls, outs = [], []
    for query, key, value in dense_groups(work):
        count, length = key.shape[:2]
        new = {"q": query, "k": key[:, -work.new :], "v": value[:, -work.new :]}
        feed = {name: x.astype(io).reshape(count, work.new, -1) for name, x in new.items()}
        feed.update(last=np.full(count, length - 1, np.int32), total=np.array(length, np.int32))
        past = np.stack([key, value]).transpose(0, 1, 3, 2, 4)
        past[..., -work.new :, :] = 0  # The timed call has to write these itself.
        if quantised:
            feed["scale"] = np.array([_INT8_SCALE])
            past = np.rint(past / _INT8_SCALE).clip(-127, 127)
        caches = replicate(past.astype(np.int8 if quantised else io), work.copies(dtype))
        outs.append(np.empty_like(feed["q"]))
        feeds = [{**feed, "past_k": keys, "past_v": values} for keys, values in caches]
        results = [{"out": outs[-1], "present_k": keys, "present_v": values} for keys, values in caches]
        calls.append(_bind([_attention_node(work, quantised)], feeds, results))

    def attend() -> None:
        for run, following in calls:
            run(following())

    return Case(attend, lambda: np.concatenate(outs).reshape(-1, work.heads, work.head_dim))

"""A live ONNX Runtime session for one GroupQueryAttention node."""

import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
onnxruntime, helper = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx.helper")

INPUTS = [
    *("query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length"),
    *("cos_cache", "sin_cache", "position_ids", "attention_bias", "head_sink", "k_scale", "v_scale"),
    *("q_norm_weight", "k_norm_weight", "query_seqlens"),
]


def group_query_attention(**arguments):
    feeds = {name: arguments[name] for name in INPUTS if arguments.get(name) is not None}
    attributes = {name: value for name, value in arguments.items() if name not in INPUTS}
    outputs = ["output", "present_key", "present_value", "output_qk"][: 4 if attributes.get("qk_output") else 3]
    inputs = [name if name in feeds else "" for name in INPUTS]
    node = helper.make_node("GroupQueryAttention", inputs, outputs, domain="com.microsoft", **attributes)
    given = [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), None) for n, x in feeds.items()]
    graph = helper.make_graph([node], "test", given, list(map(helper.make_empty_tensor_value_info, outputs)))
    opsets = [helper.make_opsetid("", 24), helper.make_opsetid("com.microsoft", 1)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    model = helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString()
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]).run(None, feeds)

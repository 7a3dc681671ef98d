import json

import numpy as np
import pytest

import numkv
from numkv import plan_cache
from numkv.__main__ import main
from numkv.models.planner import read_shape

CONFIG = {
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "hidden_size": 640,
    "max_position_embeddings": 1000,
}
LATENT = {"kv_lora_rank": 48, "qk_rope_head_dim": 16}


@pytest.mark.parametrize(
    ("settings", "shape", "dtypes"),
    [
        ({}, {"num_kv_heads": 2, "head_dim": 80}, ["float32", "float16", "int8", ("int8", "int4"), "int4"]),
        (
            {"torch_dtype": "bfloat16", "head_dim": 96, "v_head_dim": 64},
            {"num_kv_heads": 2, "head_dim": 96, "value_dim": 64},
            ["bfloat16", "int8", ("int8", "int4"), "int4"],
        ),
        (
            {"dtype": "float16", **LATENT},
            {"num_kv_heads": 1, "head_dim": 64, "value_dim": 48, "latent": True},
            ["float16", "int8", "int4"],
        ),
    ],
    ids=["float32", "bfloat16", "latent"],
)
def test_each_format_is_chosen_down_to_the_last_byte_that_a_cache_allocates(settings, shape, dtypes):
    memory = 2**40
    for dtype in dtypes:
        plan = plan_cache(CONFIG | settings, memory, 1001, sequences=2, block_size=8)
        assert (plan.dtype, plan.compression, plan.num_blocks) == (dtype, None, 2 * 126)
        kv = numkv.KVCache(3, **shape, max_bytes=plan.nbytes, block_size=8, dtype=plan.dtype)
        assert (kv.nbytes, kv.num_blocks) == (plan.nbytes, plan.num_blocks)
        assert plan_cache(CONFIG | settings, kv.nbytes, 1001, sequences=2, block_size=8).dtype == dtype
        memory = kv.nbytes - 1
    plan = plan_cache(CONFIG | settings, memory, 1001, sequences=2, block_size=8)
    assert (plan.dtype, plan.compression, plan.num_blocks) == ("int4", numkv.SnapKV(875), 2 * 125)
    assert "compression=SnapKV(875)" in str(plan)
    assert plan.nbytes <= memory


def test_the_blocks_planned_for_a_window_are_enough_to_decode():
    plan = plan_cache(CONFIG | {"model_type": "mistral", "sliding_window": 10}, "1GiB", block_size=4)
    assert plan.num_blocks == 4
    kv, token = numkv.KVCache(1, 1, 8, num_blocks=4, block_size=4, sliding_window=10), np.ones((1, 1, 8), np.float32)
    kv.add("a", [0])
    for position in range(40):
        with kv.step({"a": [position]}) as step:
            step.attend(0, token, token, token)
    assert kv.length("a") == 40


@pytest.mark.parametrize(
    ("settings", "memory", "why"), [({}, 1000, "too little"), ({"sliding_window": 100}, "400kB", "sliding windows")]
)
def test_when_nothing_fits(settings, memory, why):
    plan = plan_cache(CONFIG | settings, memory)
    assert (plan.dtype, plan.compression, plan.nbytes) == (None, None, 0)
    assert why in str(plan)


@pytest.mark.parametrize(("kv_heads", "faster"), [(8, True), (4, True), (2, True), (1, False)])
def test_quantising_is_faster_only_with_few_query_heads_on_a_kv_head(kv_heads, faster):
    plan = plan_cache(CONFIG | {"num_key_value_heads": kv_heads}, "1GB")
    assert plan.quantising_is_faster == faster == ("also speeds it up" in " ".join(str(plan).split()))
    assert plan.decode_speed < 1  # float32


@pytest.mark.parametrize(
    ("size", "shown"),
    [
        ("8GiB", "8.00 GiB"),
        (" 1.5 gib", "1.50 GiB"),
        ("8G", "8.00 GiB"),
        ("1GB", "953.67 MiB"),
        ("512", "512 B"),
        (1e9, "953.67 MiB"),
    ],
)
def test_sizes(size, shown):
    assert f"in {shown}\n" in str(plan_cache(CONFIG, size))


@pytest.mark.parametrize(
    ("arg", "value"),
    [
        *[("memory", size) for size in ("1,5GB", "-1GB", "GiB", "8 gigs", "0", "9" * 30, 0.5, None, True)],
        *[(name, value) for name in ("tokens", "sequences", "block_size") for value in (0, "8")],
        ("config", 5),
        ("config", "no/such/config.json"),
    ],
)
def test_bad_arguments_are_refused(arg, value):
    with pytest.raises(numkv.InvalidArgumentError) as caught:
        plan_cache(**{"config": CONFIG, "memory": "1GB", arg: value})
    assert caught.value.arg == arg


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_hidden_layers": None}, "no num_hidden_layers"),
        ({"num_hidden_layers": 2.5}, "num_hidden_layers 2.5"),
        ({"num_key_value_heads": 0}, "num_key_value_heads 0"),
        ({"num_key_value_heads": 3}, "multiple of its 3"),
        ({"head_dim": 10**12}, "head_dim 1000000000000"),
        ({"hidden_size": 100}, "no head_dim"),
        ({"multi_query": "false"}, "true or false"),
        ({"layer_types": ["novel"]}, "novel"),
        ({"layer_types": ["mamba"]}, "no layer"),
        ({"attn_layer_period": 8}, "which layers attend"),
        ({"global_head_dim": 512}, "same heads"),
        ({"is_encoder_decoder": True}, "decoder-only"),
        ({"max_position_embeddings": None}, "tokens must be given"),
    ],
)
def test_a_config_that_would_be_misread_is_refused(settings, message):
    with pytest.raises(numkv.InvalidArgumentError, match=message):
        plan_cache(CONFIG | settings, "1GB")


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("gpt2", (12, 12, 12, 64, None)),
        ("falcon", (32, 71, 1, 64, None)),
        ("mistral", (32, 32, 8, 128, 4096)),
        ("qwen2", (32, 32, 32, 128, None)),
        ("gemma2", (26, 8, 4, 256, None)),
        ("gemma3n_text", (20, 8, 2, 256, None)),
        ("llava", (32, 32, 32, 128, None)),
        ("qwen3_next", (12, 16, 2, 256, None)),
        ("deepseek_v3", (61, 128, 1, 576, None)),
    ],
)
def test_transformers_own_configurations(kind, expected):
    shape = read_shape(pytest.importorskip("transformers").AutoConfig.for_model(kind))
    assert (*shape[:4], shape.window) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_command_reads_a_file_or_its_folder(tmp_path, capsys, encoding):
    text = json.dumps(CONFIG | {"_name_or_path": "modèle", "hidden_size": 640.0}, ensure_ascii=False, indent=1)
    (tmp_path / "config.json").write_text(text, encoding, newline="\r\n")
    for path in tmp_path, tmp_path / "config.json":
        assert main(["plan", str(path), "--memory", "4MB", "--tokens", "800", "--sequences", "4"]) == 0
        output = capsys.readouterr().out
        assert "Use dtype='int8', num_blocks=200:" in output
        assert max(map(len, output.splitlines())) <= 80
    assert main(["plan", str(tmp_path), "--memory", "1kB"]) == 1


@pytest.mark.parametrize("content", ["", '{"num_hidden_layers": 3', "[]", "[" * 10**5, " " * (2**24 + 1)], ids=len)
def test_the_command_explains_a_bad_file(tmp_path, capsys, content):
    (tmp_path / "config.json").write_text(content)
    assert main(["plan", str(tmp_path), "--memory", "1GB"]) == 2
    assert capsys.readouterr().err.startswith("error: config ")

import contextlib
import json
import re

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import numkv
from numkv import plan_cache
from numkv.__main__ import main
from numkv.models import footprint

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


@pytest.mark.parametrize(("kv_heads", "int8_speed"), [(8, "1.7"), (4, "1.6"), (2, "1.5"), (1, "1.3")])
def test_quantising_gains_most_with_few_query_heads_on_a_kv_head(kv_heads, int8_speed):
    plan = plan_cache(CONFIG | {"num_key_value_heads": kv_heads}, "1GB")
    assert [line.split()[-1] for line in str(plan).splitlines() if line.startswith("int8 ")] == [int8_speed]
    assert plan.quantising_is_faster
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
        ("gpt2", (12, 12, 64, None)),
        ("falcon", (32, 1, 64, None)),
        ("mistral", (32, 8, 128, 4096)),
        ("qwen2", (32, 32, 128, None)),
        ("gemma2", (26, 4, 256, None)),
        ("gemma3n_text", (20, 2, 256, None)),
        ("llava", (32, 32, 128, None)),
        ("qwen3_next", (12, 2, 256, None)),
        ("deepseek_v3", (61, 1, 576, None)),
    ],
)
def test_transformers_own_configurations(kind, expected):
    layers, kv_heads, head_dim, window = expected
    plan = plan_cache(pytest.importorskip("transformers").AutoConfig.for_model(kind), "1TB", tokens=8192)
    assert (plan.dtype, plan.num_blocks) == ("float32", window // 16 + 1 if window else 512)
    assert plan.nbytes == plan.num_blocks * 16 * layers * kv_heads * head_dim * (4 if kind == "deepseek_v3" else 8)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_command_reads_a_file_or_its_folder(tmp_path, capsys, encoding):
    text = json.dumps(CONFIG | {"_name_or_path": "modèle", "hidden_size": 640.0}, ensure_ascii=False, indent=1)
    (tmp_path / "config.json").write_text(text, encoding, newline="\r\n")
    for path in tmp_path, tmp_path / "config.json":
        assert main(["plan", str(path), "--memory", "4MB", "--tokens", "500", "--sequences", "4"]) == 0
        output = capsys.readouterr().out
        assert "Use dtype='float16', max_bytes=3932160:" in output
        assert "\nint8_channel " in output
        assert max(map(len, output.splitlines())) <= 80
    assert main(["plan", str(tmp_path), "--memory", "1kB"]) == 1


@pytest.mark.parametrize("content", ["", '{"num_hidden_layers": 3', "[]", "[" * 10**5, " " * (2**24 + 1)], ids=len)
def test_the_command_explains_a_bad_file(tmp_path, capsys, content):
    (tmp_path / "config.json").write_text(content)
    assert main(["plan", str(tmp_path), "--memory", "1GB"]) == 2
    assert capsys.readouterr().err.startswith("error: config ")


HYBRID = CONFIG | {
    "model_type": "lara_mini",
    "num_hidden_layers": 4,
    "head_dim": 32,
    "layer_types": ["linear_attention", "sliding_attention", "full_attention", "sliding_attention"],
    "sliding_window": 21,
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "linear_conv_kernel_dim"], 4),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 3),
}
MAMBA = {
    "model_type": "mamba",
    "num_hidden_layers": 2,
    "hidden_size": 8,
    "expand": 2,
    "state_size": 4,
    "conv_kernel": 3,
}
SHARING = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"], "num_kv_shared_layers": 1}
MODELS = [
    CONFIG,
    CONFIG | LATENT,
    CONFIG | {"sliding_window": 30},
    CONFIG | SHARING | {"sliding_window": 9},
    HYBRID,
    MAMBA,
]


def step_through(kv, tokens):
    count = sum(map(len, tokens.values()))
    with kv.step(tokens) as step:
        for index, layer in enumerate(kv.layers):
            if isinstance(layer, numkv.StateLayer):
                for array in (array for seq in tokens for array in step.state(index, seq)[1].values()):
                    array[...] = 0
            elif isinstance(layer, numkv.SharedLayer):
                step.attend(index, np.ones((count, 2, kv.layers[layer.source].head_dim), np.float32))
            else:
                rows = np.ones((count, layer.num_kv_heads, layer.head_dim), np.float32)
                step.attend(index, rows, rows, None if layer.latent else rows)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    config=st.sampled_from(MODELS),
    tokens=st.sampled_from([1, 20, 65, 200, 330]),
    sequences=st.integers(1, 4),
    chunk=st.sampled_from([None, 7, 64]),
    block_size=st.sampled_from([None, 4, 16]),
    share=st.sampled_from([1, 0.5, 0.45, 0.35, 0.25, 0.15, 0.12, 0.1]),
)
@example(config=CONFIG, tokens=700, sequences=4, chunk=700, block_size=None, share=0.15)  # compressed int4_channel
def test_a_layered_plan_can_be_built_and_holds_what_was_asked(config, tokens, sequences, chunk, block_size, share):
    options = {"tokens": tokens, "sequences": sequences, "block_size": block_size, "chunk": chunk, "layered": True}
    memory = int(share * plan_cache(config, "1GB", **options).nbytes)
    plan = plan_cache(config, memory, **options)
    if plan.dtype is None:
        assert (share < 1, plan.nbytes) == (True, 0)
        return
    assert plan.nbytes <= memory
    kv = numkv.KVCache.from_config(
        config, max_bytes=plan.nbytes, dtype=plan.dtype, compression=plan.compression, block_size=block_size
    )
    assert kv.num_blocks == plan.num_blocks
    spare = re.search(r"room for (\d+) new", " ".join(str(plan).split()))
    generated = int(spare[1]) if spare else min(3, tokens - 1)
    for seq in range(sequences):
        kv.add(seq, [seq] * (tokens - generated))
    for together in [[seq] for seq in range(sequences)] if plan.compression else [range(sequences)]:
        while kv.length(together[0]) < tokens - generated:
            step_through(kv, {seq: kv.next_chunk(seq, chunk or kv.block_size) for seq in together})
    for _ in range(generated):
        step_through(kv, {seq: [seq] for seq in range(sequences)})
    assert [kv.length(seq) for seq in range(sequences)] == [tokens] * sequences


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    dtype=st.sampled_from(["int8_channel", "int4_channel"]),
    head_dim=st.sampled_from([8, 64, 64]),
    windows=st.lists(st.sampled_from([None, 3, 40, 129]), min_size=1, max_size=2),
    has_state=st.booleans(),
    block_size=st.sampled_from([None, 8, 48]),
    rollback=st.sampled_from([0, 16, 33]),
    chunk=st.sampled_from([None, 5, 32, 70]),
    tokens=st.integers(1, 330),
    sequences=st.integers(1, 2),
    moves=st.lists(st.integers(-90, 200).filter(bool), max_size=12),
)
def test_a_pool_of_rounded_blocks_holds_its_load(
    dtype, head_dim, windows, has_state, block_size, rollback, chunk, tokens, sequences, moves
):
    layers = [numkv.AttentionLayer(2, head_dim, sliding_window=window) for window in windows]
    layers += [numkv.StateLayer(conv=((5,), "float32"))] * has_state
    size = footprint.pool_bytes(
        footprint.layout_of(layers, dtype, block_size), footprint.Load(tokens, sequences, rollback, chunk)
    )
    kv = numkv.KVCache.from_layers(layers, max_bytes=size, dtype=dtype, block_size=block_size, rollback=rollback)
    most, length = chunk if chunk and any(windows) else tokens, 0
    for seq in range(sequences):
        kv.add(seq, [seq])
    for move in [*moves, *[tokens] * tokens]:
        if move > 0 and (count := min(move, most, tokens - length)):
            step_through(kv, {seq: [seq] * count for seq in kv})
        elif move < 0:
            for seq in kv:
                with contextlib.suppress(numkv.BoundsError):  # past a window, or where no state is kept
                    kv.truncate(seq, max(length + move, 0) if seq == 0 else kv.length(0))
            assume(len(set(map(kv.length, kv))) == 1)
        length = kv.length(0)
    assert length == tokens


@pytest.mark.parametrize("dtype", ["int8_channel", "int4_channel"])
@pytest.mark.parametrize("window", [None, 129])
def test_the_load_of_rounded_blocks_is_within_two_blocks_of_a_real_peak(dtype, window):
    layers, peak = [numkv.AttentionLayer(1, 64, sliding_window=window)], 0
    layout = footprint.layout_of(layers, dtype)
    size = footprint.pool_bytes(layout, footprint.Load(400, chunk=70))
    kv = numkv.KVCache.from_layers(layers, max_bytes=size, dtype=dtype)
    kv.add("a", [0])
    for count in 35, 70, 70, 70, 14, 70, 62:
        peak = max(peak, kv.used_bytes + kv.blocks_needed({"a": [0] * count}) * layout.unit)
        step_through(kv, {"a": [0] * count})
    assert size - 2 * layout.sizes[0] <= peak <= size


def test_a_layered_plan_prefers_formats_scaled_by_channel():
    config, memory, plans = CONFIG | {"head_dim": 128, "dtype": "bfloat16"}, 2**40, []
    for _ in range(4):
        plans.append(plan := plan_cache(config, memory, 32768, sequences=2, layered=True))
        memory = plan.nbytes - 1
    assert [plan.dtype for plan in plans] == ["bfloat16", "int8_channel", "int4_channel", "int4_channel"]
    assert [plan.compression is not None for plan in plans] == [False, False, False, True]
    assert "block_size" not in str(plans[1])
    assert "block_size=16" in str(plan_cache(config, plans[1].nbytes, 32768, block_size=16, sequences=3, layered=True))
    assert re.search(r"\nint4_channel +888 ", str(plans[0]))
    assert "_channel" not in str(plan_cache(config, memory, 32768))
    assert "_channel" not in str(plan_cache(config, memory, 32768, block_size=3, layered=True))  # which they refuse

    short = plan_cache(config, "115kB", 64, layered=True)  # all of which would stay in float16
    assert short.dtype == "int8"
    assert "warns" in str(short)


@pytest.mark.parametrize("config", [CONFIG, CONFIG | LATENT, HYBRID], ids=["plain", "latent", "hybrid"])
def test_a_layered_plan_names_a_policy_only_if_one_whole_prompt_fits(config):
    options = {"tokens": 1000, "layered": True}
    one = plan_cache(config, "1GB", **options)
    while (smaller := plan_cache(config, one.nbytes - 1, **options)).dtype is not None:
        one = smaller
    assert (one.dtype, one.compression, smaller.compression) == ("int4", None, None)
    assert "held whole" in str(smaller)
    assert 32 <= plan_cache(config, 2 * one.nbytes, sequences=4, **options).compression.budget < 1000 / 3


def test_the_command_counts_each_layer_for_what_it_holds(tmp_path, capsys):
    text = {"hidden_size": 3840, "num_attention_heads": 16, "num_hidden_layers": 48, "num_key_value_heads": 8}
    gemma = {"model_type": "gemma3", "torch_dtype": "bfloat16", "text_config": text | {"sliding_window": 1024}}
    expected = {
        "40 a window of 1,024: 8 KV heads of 256 490.00 MiB 8 every token: 8 KV heads of 256 8.00 GiB": gemma,
        "1 a state of 768 B 2.25 KiB": HYBRID,
        "1 an earlier layer's keys 0 B": MODELS[3],
        "2 a state of 448 B": MAMBA,
    }
    for rows, config in expected.items():
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert main(["plan", str(tmp_path), "--memory", "9GiB", "--tokens", "131072", "--chunk", "512"]) == 0
        output = capsys.readouterr().out
        assert rows in " ".join(output.split())
        assert max(map(len, output.splitlines())) <= 80


def test_the_constructors_plan_takes_what_it_always_has():
    for config in CONFIG | {"model_type": "novel"}, CONFIG | {"layer_types": ["attention", "mamba"] * 3}:
        assert plan_cache(config, "1GB") == plan_cache(CONFIG, "1GB")
    with pytest.raises(numkv.InvalidArgumentError, match="layered=True"):
        plan_cache(CONFIG | {"per_layer_config": {"1": {"head_dim": 8}}}, "1GB")
    with pytest.raises(numkv.InvalidArgumentError, match="chunk is given"):
        plan_cache(CONFIG, "1GB", chunk=8)


@pytest.mark.parametrize(("options", "arg"), [({"layered": "no"}, "layered"), ({"layered": True, "chunk": 0}, "chunk")])
def test_bad_options_of_a_layered_plan_are_refused(options, arg):
    with pytest.raises(numkv.InvalidArgumentError) as caught:
        plan_cache(CONFIG, "1GB", **options)
    assert caught.value.arg == arg

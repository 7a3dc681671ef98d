"""`generate` gives each prompt what `model.generate` gives it alone."""

import copy
import functools
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import numkv
from numkv import BoundsError, DTypeError, InvalidArgumentError, KVCache

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from support.architectures import VOCABULARY, one_thread, small_model  # noqa: E402
from support.generation import (  # noqa: E402
    assert_as_stock,
    check_batching,
    random_prompts,
    replies_and_logits,
    stock_output,
    stock_replies,
)
from support.model_pairs import build  # noqa: E402
from transformers import GenerationConfig  # noqa: E402

from numkv.compat.transformers import NumKVCache, generate  # noqa: E402

PROMPTS = random_prompts(30, 2, 19, 7, shared=35)


@pytest.fixture(autouse=True)
def _one_thread():
    with one_thread():
        yield


@functools.cache
def llama():
    return build("llama", "sdpa")


def cache_for(model, tokens=1024, **options):
    """With room for about that many tokens of `llama()` in float32."""
    return KVCache.from_config(model.config, max_bytes=512 * tokens, **{"dtype": "float32"} | options)


@pytest.fixture
def passes():
    """How many tokens each forward pass of `llama()` has had."""
    counts = []
    hook = llama().get_input_embeddings().register_forward_hook(lambda _, ids, out: counts.append(ids[0].numel()))
    yield counts
    hook.remove()


FAMILIES = """llama mistral qwen2 qwen3 qwen3_moe gemma2 gemma3 gemma3_text gemma4 gemma4_text gemma4_unified gpt_oss
    deepseek_v3 qwen3_next qwen3_5 kimi_linear lfm2 falcon_h1 granitemoehybrid nemotron_h mamba2 zaya gpt2 mllama"""


@pytest.mark.parametrize("kind", FAMILIES.split())
def test_a_family_gives_the_stock_logits(kind):
    assert check_batching(small_model(kind)) is None


@pytest.mark.parametrize("kind", ["bart", "ctrl"])
def test_a_model_that_counts_positions_by_its_cache_runs_one_sequence_a_pass(kind):
    assert check_batching(small_model(kind)) is None


@pytest.mark.parametrize(("kind", "max_bytes"), [("llama", 2**18), ("gpt_oss", 2**18), ("qwen3_next", 2**17)])
def test_preemption_changes_no_token(kind, max_bytes):
    model, prompts = small_model(kind), random_prompts(30, 14, 13, 12, 15)
    kv = KVCache.from_config(model.config, max_bytes=max_bytes, dtype="float32", rollback=0)
    assert_as_stock(model, prompts, 7, kv)
    assert kv.stats().prompt_tokens > sum(map(len, prompts)), "nothing was preempted"
    assert kv.free_blocks == kv.num_blocks


def test_prefixes_are_computed_once_and_kept_between_calls(passes):
    prompts = [*PROMPTS, *random_prompts(4, 9, shared=16, seed=1), PROMPTS[0]]
    first = generate(llama(), prompts, max_new_tokens=3, cache=(kv := cache_for(llama())))
    assert sum(passes) == sum(map(len, prompts)) - 3 * 32 - 16 - 64 + 2 * len(prompts)
    passes.clear()
    assert generate(llama(), prompts, max_new_tokens=3, cache=kv) == first
    assert sum(passes) == sum((len(prompt) - 1) % 16 + 1 + 2 for prompt in prompts)
    assert first == stock_replies(llama(), prompts, 3)


def test_a_model_with_states_computes_a_prefix_once_and_decodes_in_batches():
    model, shapes = small_model("lfm2"), []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, out: shapes.append(tuple(ids[0].shape)))
    generate(model, PROMPTS, max_new_tokens=6, generation_config=GenerationConfig(min_new_tokens=6))
    assert sum(rows * count for rows, count in shapes) == sum(map(len, PROMPTS)) - 3 * 32 + 4 * 5
    assert (4, 1) in shapes


def test_a_long_prompt_goes_in_chunks(passes):
    generate(llama(), random_prompts(1100), max_new_tokens=2)
    generate(llama(), random_prompts(50), max_new_tokens=1, generation_config=GenerationConfig(prefill_chunk_size=20))
    assert passes == [512, 512, 76, 1, 20, 20, 10]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("kind", ["llama", "deepseek_v3", "lfm2"])
def test_other_dtypes_are_as_near_float32_as_the_stock_attention(kind, dtype):
    model, prompts = small_model(kind, **{"first_k_dense_replace": 6} if kind == "deepseek_v3" else {}), PROMPTS[1:3]
    exact = torch.cat([stock_output(model, prompt, 1).logits[0] for prompt in prompts])
    model.to(dtype)
    stock = torch.cat([stock_output(model, prompt, 1).logits[0] for prompt in prompts])
    ours = torch.stack([rows[0] for rows in replies_and_logits(model, prompts, 3)[1]])
    assert (ours - exact).norm() < 1.5 * (stock - exact).norm() + 1e-3


@pytest.mark.parametrize("prompts", [torch.tensor([[5, 6], [7, 8]]), ((5, 6), range(7, 9)), iter([[5, 6], [7, 8]])])
def test_prompts_may_be_any_sequences_of_integers(prompts):
    assert generate(llama(), prompts, max_new_tokens=2) == stock_replies(llama(), [[5, 6], [7, 8]], 2)
    assert generate(llama(), [], max_new_tokens=2) == []


def test_the_bar_shows_tokens_per_second(capsys):
    generate(llama(), PROMPTS, max_new_tokens=2)
    assert capsys.readouterr() == ("", "")
    generate(llama(), PROMPTS, max_new_tokens=2, progress=True)
    assert re.search(r"4/4 .* \d+ tokens/s computed, [\d.]+ tokens/s new", capsys.readouterr().err)


# ---- The cache


def test_preemption_does_not_change_what_a_policy_keeps():
    policy, prompts = numkv.SnapKV(16, window=8), random_prompts(40, 33, 21, 45)
    model, small = build("llama", "numkv"), cache_for(llama(), 80, compression=policy)
    expected = [
        stock_replies(model, [each], 24, cache=NumKVCache(model.config, compression=policy))[0] for each in prompts
    ]
    assert generate(llama(), prompts, max_new_tokens=24, cache=small) == expected
    assert expected != stock_replies(llama(), prompts, 24)


@pytest.mark.parametrize("guaranteed", [1.0, 0.2])
def test_with_slack_a_prompt_far_longer_than_the_pool_fits_and_neighbours_change_nothing(guaranteed):
    policy = numkv.Eviction(numkv.KeyDiff(), 32, guaranteed=guaranteed, slack=16)
    prompts, config = random_prompts(700, 20, 300, 90), GenerationConfig(prefill_chunk_size=64)
    options = {"max_new_tokens": 24, "generation_config": config}
    alone = [generate(llama(), [each], cache=cache_for(llama(), compression=policy), **options)[0] for each in prompts]
    assert generate(llama(), prompts, cache=cache_for(llama(), 112, compression=policy), **options) == alone
    with pytest.raises(BoundsError, match=r"prompts\[\d\] has [37]00 tokens"):
        generate(llama(), prompts, cache=cache_for(llama(), 112, compression=replace(policy, slack=None)), **options)


@pytest.mark.parametrize(("dtype", "most"), [("int8_channel", 0.03), ("int4_channel", 0.4)])
def test_a_format_scaled_by_channel_shares_prefixes_and_stays_near(passes, dtype, most):
    prompts = random_prompts(30, 20, 41, shared=130)
    rounded = replies_and_logits(llama(), prompts, 1, cache_for(llama(), dtype=dtype))[1]
    assert sum(passes) == sum(map(len, prompts)) - 2 * 128
    exact = torch.cat(replies_and_logits(llama(), prompts, 1)[1])
    assert 0 < (torch.cat(rounded) - exact).norm() / exact.norm() < most


@pytest.mark.parametrize(
    ("kind", "dtype"), [("llama", "int4_channel"), ("gemma4_text", "float32"), ("qwen3_next", "float32")]
)
def test_a_new_cache_finds_the_prompts_in_a_store(tmp_path, kind, dtype):
    model, prompts, runs = small_model(kind), random_prompts(18, 27, shared=64), []
    for _ in range(2):
        with numkv.PrefixStore(tmp_path, max_bytes=2**24, model=kind) as store:
            kv = cache_for(model, 4096, dtype=dtype, store=store)
            runs.append((generate(model, prompts, max_new_tokens=4, cache=kv), kv.stats().stored_hit_tokens))
    assert (runs[0][1], runs[1][0]) == (0, runs[0][0])
    assert runs[1][1] >= 64
    assert dtype != "float32" or runs[1][0] == stock_replies(model, prompts, 4)


def test_the_constructors_cache_and_any_format_will_do():
    exact = replies_and_logits(llama(), PROMPTS, 1, KVCache(2, 2, 16, num_blocks=20, dtype="float32", value_dim=16))[1]
    for dtype in "float16", ("int8", "bfloat16"):
        rounded = replies_and_logits(llama(), PROMPTS, 1, cache_for(llama(), dtype=dtype))[1]
        assert 0 < (torch.cat(rounded) - torch.cat(exact)).abs().max() < 0.3


@pytest.mark.parametrize(
    ("cache", "error", "message"),
    [
        (lambda: NumKVCache(llama().config), DTypeError, "is a NumKVCache, but must be a KVCache"),
        (lambda: KVCache(3, 2, 16, num_blocks=20), InvalidArgumentError, "has 3 layers, but the model 2"),
        (lambda: KVCache(2, 1, 16, num_blocks=20), InvalidArgumentError, r"AttentionLayer\(1, 16\) in layer 0"),
        (lambda: KVCache(2, 2, 16, num_blocks=20, sliding_window=9), InvalidArgumentError, "sliding_window=9"),
    ],
)
def test_a_cache_for_other_layers_is_refused(cache, error, message):
    with pytest.raises(error, match=f"^cache .*{message}"):
        generate(llama(), PROMPTS, max_new_tokens=1, cache=cache())


def test_a_cache_that_would_round_the_states_is_refused():
    model = small_model("lfm2", dtype=torch.bfloat16).float()
    with pytest.raises(InvalidArgumentError, match=r"^cache has StateLayer.*bfloat16"):
        generate(model, PROMPTS, max_new_tokens=1, cache=cache_for(model))
    assert_as_stock(model, PROMPTS[:2], 2)


# ---- Refusals and errors


@pytest.mark.parametrize(
    ("prompts", "error", "message"),
    [
        ([[1], []], InvalidArgumentError, r"prompts\[1\] is empty"),
        ([[1], [2, VOCABULARY]], BoundsError, r"prompts\[1\]\[1\] is 97, but the model has tokens 0 to 96"),
        ([[1], [-1]], BoundsError, r"prompts\[1\]\[0\] is -1"),
        ([[2], [1] * 62], BoundsError, r"prompts\[1\] has 62 tokens, and with 4 new ones needs 5 blocks, .* for 4"),
        ([[1.0]], DTypeError, r"prompts\[0\]"),
        (["Hello"], DTypeError, r"prompts\[0\]"),
        ("Hello", DTypeError, "must be a list of lists of token ids"),
        ({"input_ids": [[1]]}, DTypeError, "must be a list of lists of token ids"),
        ([1, 2], numkv.ShapeError, r"prompts\[0\]"),
    ],
)
def test_bad_prompts_are_refused_before_any_work(passes, prompts, error, message):
    with pytest.raises(error, match=message) as caught:
        generate(llama(), prompts, max_new_tokens=4, cache=(kv := cache_for(llama(), 64)))
    assert (caught.value.arg, passes, kv.stats().prompt_tokens) == ("prompts", [], 0)
    assert llama().config._attn_implementation == "sdpa"


@pytest.mark.parametrize("change", [{"model": "gpt2"}, {"max_new_tokens": 0}, {"progress": "yes"}])
def test_other_bad_arguments_are_named(change):
    with pytest.raises(InvalidArgumentError) as caught:
        generate(**{"model": llama(), "prompts": PROMPTS, "max_new_tokens": 1} | change)
    assert caught.value.arg in change


@pytest.mark.parametrize(
    ("kind", "changes", "why"),
    [
        ("mamba", {}, "starts its scan from zeros"),
        ("jamba", {}, "starts its scan from zeros"),
        ("llama4_text", {}, "its mask is neither causal nor a sliding window"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "its mask is neither"),
        ("bert", {"is_decoder": False}, ""),
        ("moshi", {}, "attends with a window of None, but caches one of 7"),
        ("bloom", {}, "computes with its cached keys itself"),
        ("recurrent_gemma", {}, "keeps its states in its modules"),
        ("deepseek_v32", {}, "sparse attention"),
    ],
)
def test_other_models_are_refused_by_name(kind, changes, why):
    model = small_model(kind, **changes)
    with pytest.raises(InvalidArgumentError, match=f"^model has model_type '{kind}', which generate cannot .*{why}"):
        generate(model, PROMPTS, max_new_tokens=1)
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize("kind", ["mamba", "falcon_mamba", "jamba", "zamba"])
def test_the_hybrids_that_are_refused_cannot_continue_a_prompt_with_the_stock_cache(kind):
    model, ids = small_model(kind), torch.tensor(PROMPTS[1:2])
    in_chunks = model(ids[:, 30:], cache=model(ids[:, :30], use_cache=True).cache, use_cache=True).logits
    assert (in_chunks - model(ids).logits[:, 30:]).abs().max() > 1e-3


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 2.0}


@pytest.mark.parametrize(
    "changes",
    [
        {"max_position_embeddings": 40, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
        {"max_position_embeddings": 80, "rope_parameters": LONGROPE | {"original_max_position_embeddings": 40}},
    ],
)
def test_a_rope_that_depends_on_the_length_is_served_until_it_does(changes):
    model, prompts = build("llama", "eager", **changes), random_prompts(37, 5)
    assert_as_stock(model, prompts, 4)
    with pytest.raises(BoundsError, match=r"prompts\[0\] has 37 tokens, .* llama model changes .* beyond 40"):
        generate(model, prompts, max_new_tokens=5)


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("at", [0, 1, 3])
def test_after_an_error_the_model_and_the_cache_are_as_they_were(error, at):
    model, kv, calls = llama(), cache_for(llama()), iter(range(99))
    kv.add("mine", [1, 2, 3])

    def fail(*_):
        if next(calls) == at:
            raise error

    with model.model.layers[1].register_forward_pre_hook(fail), pytest.raises(error):
        generate(model, PROMPTS, max_new_tokens=5, cache=kv)
    assert ([*kv], kv.free_blocks) == (["mine"], kv.num_blocks)
    assert model.config._attn_implementation == "sdpa"
    assert_as_stock(model, PROMPTS, 3, kv)


def test_each_part_of_a_model_gets_its_own_attention_back():
    model = small_model("gemma3", {"text_config": "eager", "vision_config": "sdpa"})

    def described():
        parts = model.config, model.config.text_config, model.config.vision_config
        return [each._attn_implementation for each in parts], model.config.to_dict(), vars(model.generation_config)

    before = copy.deepcopy(described())
    generate(model, PROMPTS[:1], max_new_tokens=1, generation_config=GenerationConfig(min_new_tokens=1))
    assert described() == before


def test_threads_take_turns_on_a_model():
    with ThreadPoolExecutor(3) as pool:
        replies = pool.map(lambda prompt: generate(llama(), [prompt], max_new_tokens=4)[0], PROMPTS)
    assert [*replies] == stock_replies(llama(), PROMPTS, 4)
    assert llama().config._attn_implementation == "sdpa"


@pytest.mark.parametrize("kind", ["gpt2", "opt", "gptj"])
def test_a_table_of_positions_is_served_to_its_end(kind):
    model, prompts = small_model(kind, max_position_embeddings=40, num_hidden_layers=1), random_prompts(5, 39)
    assert_as_stock(model, prompts, 2)
    with pytest.raises(BoundsError, match=r"prompts\[1\] has 39 tokens, .* table of only 40 positions"):
        generate(model, prompts, max_new_tokens=3)

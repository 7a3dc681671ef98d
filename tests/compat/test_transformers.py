import copy
import subprocess
import sys
import types
import weakref

import pytest
from hypothesis import strategies as st
from support.processes import PACKAGE
from support.values import one_of, property_test, rngs

import numkv
from numkv import SnapKV

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from support.architectures import assert_same_generation, generate, one_thread, prompts  # noqa: E402
from support.model_pairs import MODELS, SMALL, build, logits, pair  # noqa: E402

from numkv.compat.transformers import NumKVCache  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # for `cache`; both are accepted


@pytest.fixture(autouse=True)
def _inference():
    with one_thread():
        yield


@pytest.mark.model
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_models_give_the_stock_tokens(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    texts = ["The capital of France is", "Early one morning, before the baker had lit his oven, a stranger came to"]
    inputs = tokenizer(texts, return_tensors="pt", padding=True)
    searches = {"max_new_tokens": 16}, {"num_beams": 3, "max_new_tokens": 8}
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="sdpa")
    expected = [generate(model, inputs, **search).sequences.tolist() for search in searches]
    model.set_attn_implementation("numkv")
    for search, tokens in zip(searches, expected, strict=True):
        assert generate(model, inputs, NumKVCache(model.config), **search).sequences.tolist() == tokens


@pytest.mark.parametrize("cache", ["numkv", "stock", "static", "none"])
@pytest.mark.parametrize("kind", MODELS)
def test_windows_softcaps_sinks_chunks_and_shared_layers(kind, cache):
    stock, ours = pair(kind)
    options = {"numkv": {"cache": NumKVCache(ours.config)}, "none": {"use_cache": False}, "stock": {}}
    inputs = prompts(29, 3, 18)
    options = options.get(cache, {"cache_implementation": "static"})
    expected = generate(stock, inputs, **({} if cache == "numkv" else options))
    assert_same_generation(generate(ours, inputs, **options), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 4, "max_new_tokens": 40},
        {"do_sample": True, "num_return_sequences": 2},
        {"prefill_chunk_size": 8},
    ],
    ids=["beams", "sampling", "chunked prefill"],
)
def test_ways_to_generate(options):
    stock, ours = pair()
    inputs = prompts(30, 11)
    assert_same_generation(
        generate(ours, inputs, NumKVCache(ours.config), **options), generate(stock, inputs, **options)
    )


def test_assisted_decoding_crops_rejected_drafts():
    (stock, ours), inputs = pair(), prompts(28)
    assistant, cache = build("llama", "sdpa", num_hidden_layers=1), NumKVCache(ours.config)
    assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
    assert_same_generation(generate(ours, inputs, cache, assistant_model=assistant), generate(stock, inputs))
    assert cache.held() == [28 + 7]


def test_drafts_are_never_compressed_with_the_prompt():
    (_, ours), inputs = pair(), prompts(28)
    assistant, cache = build("llama", "sdpa", num_hidden_layers=1), NumKVCache(ours.config, compression=SnapKV(16, 8))
    with pytest.raises(numkv.InvalidArgumentError, match="drafts of assisted decoding"):
        generate(ours, inputs, cache, assistant_model=assistant)
    assert cache.get_seq_length() == 0


def test_a_dropped_cache_is_freed_at_once():
    _, ours = pair()
    cache = NumKVCache(ours.config)
    with torch.inference_mode():
        generate(ours, prompts(5), cache)
    alive = weakref.ref(cache)
    del cache
    assert alive() is None


def test_a_mask_that_was_made_in_advance_is_passed_on():
    (stock, ours), inputs = pair(), prompts(9, 4)
    mask = transformers.masking_utils.create_causal_mask(
        ours.config, torch.empty(2, 9, 0), inputs["attention_mask"], None
    )
    actual = logits(ours, inputs["input_ids"], NumKVCache(ours.config), mask)
    torch.testing.assert_close(actual[:, 5:], stock(**inputs).logits[:, 5:], atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "mistral", "moshi"])
def test_a_second_turn_reuses_the_cache_and_a_copy_of_it(kind):
    (stock, ours), first, question = pair(kind), prompts(20, 9), prompts(2, 6)
    cache = NumKVCache(ours.config)
    answer = generate(ours, first, cache).sequences
    masks = first["attention_mask"], torch.ones(2, 8, dtype=torch.long), question["attention_mask"]
    second = {"input_ids": torch.hstack([answer, question["input_ids"]]), "attention_mask": torch.hstack(masks)}
    expected = generate(stock, second, generate(stock, first).cache)
    for reused in copy.deepcopy(cache), cache:
        assert_same_generation(generate(ours, second, reused), expected)
    assert (cache.get_seq_length(), cache.held()) == (20 + 8 + 6 + 7, [20 + 8 + 2 + 7, 9 + 8 + 6 + 7])


@pytest.mark.parametrize("backend", [types.SimpleNamespace(examples=25)], ids=["cpu"])
@property_test
def test_any_order_of_passes_crops_and_reorders_matches_the_stock_cache(backend, draw):
    (stock, ours), rng = pair(), draw(rngs)
    expected, cache, mask = transformers.DynamicCache(), NumKVCache(ours.config), torch.ones(2, 0, dtype=torch.bool)
    for action in ["pass", *draw(st.lists(one_of("pass", "pass", "crop", "reorder", "repeat"), max_size=9)), "pass"]:
        if action == "pass":
            shape = len(mask), draw(one_of(1, 2, 31, 40))
            ids, real = torch.from_numpy(rng.integers(0, 97, shape)), torch.from_numpy(rng.random(shape) < 0.8)
            mask = torch.hstack([mask, real])
            actual, wanted = logits(ours, ids, cache, mask), logits(stock, ids, expected, mask)
            torch.testing.assert_close(actual[real], wanted[real], atol=2e-4, rtol=0)
        elif action == "crop":
            mask = mask[:, : draw(st.integers(1, mask.shape[1]))]
            for each in cache, expected:
                each.crop(mask.shape[1] - each.get_seq_length())
        elif action == "reorder":
            rows = torch.from_numpy(rng.integers(0, len(mask), 3))
            mask = mask[rows]
            for each in cache, expected:
                each.reorder_cache(rows)
        elif len(mask) < 4:
            mask = mask.repeat_interleave(2, dim=0)
            for each in cache, expected:
                each.batch_repeat_interleave(2)
        assert cache.held() == mask.sum(dim=1).tolist()


def test_beams_share_the_prompts_blocks_and_reuse_freed_ones():
    _, ours = pair()
    cache = NumKVCache(ours.config)
    logits(ours, prompts(640)["input_ids"], cache)
    alone = cache.nbytes
    cache.batch_repeat_interleave(4)
    for _ in range(30):
        logits(ours, torch.ones(4, 1, dtype=torch.long), cache)
        cache.reorder_cache(torch.tensor([0, 0, 1, 1]))
    assert cache.nbytes < 1.75 * alone
    cache.reset()
    assert (cache.nbytes, cache.get_seq_length(), cache.held()) == (0, 0, [])


def test_a_callers_own_masks():
    (stock, ours), ids = pair(), prompts(12, 12)["input_ids"]
    hidden = torch.ones(2, 12, dtype=torch.long).index_fill(1, torch.tensor([2, 3]), 0)
    bias = torch.randn(2, 4, 3, 12, generator=torch.Generator().manual_seed(0))
    for mask in hidden, bias:
        results = []
        for model, cache in (stock, None), (ours, None), (ours, NumKVCache(ours.config)):
            cache = model(ids[:, :9], past_key_values=cache).past_key_values
            results.append(logits(model, ids[:, 9:], cache, mask))
        torch.testing.assert_close(results[1:], results[:1] * 2, atol=2e-4, rtol=0)


def test_packed_sequences_do_not_see_each_other():
    inputs = {"input_ids": prompts(9)["input_ids"], "position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]])}
    expected, actual = (model(**inputs, use_cache=False).logits for model in pair())
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


def test_an_encoder():
    inputs, results = prompts(9, 4), []
    for attention in "eager", "numkv":
        torch.manual_seed(0)
        model = transformers.AutoModel.from_config(transformers.BertConfig(**SMALL), attn_implementation=attention)
        results.append(model.eval()(**inputs).last_hidden_state)
    torch.testing.assert_close(*results, atol=2e-4, rtol=0)


def relative_error(model, cache):
    """Of the logits of a prompt and a token, against the stock model in float32."""
    ids = prompts(41)["input_ids"]
    actual, expected = torch.hstack([logits(model, part, cache) for part in ids.split(40, 1)]), pair()[0](ids).logits
    assert actual.dtype == model.dtype
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_model_in_another_dtype_is_as_accurate_as_with_the_stock_attention(dtype):
    stock, ours = (copy.deepcopy(model).to(dtype) for model in pair())
    cache = NumKVCache(ours.config)
    allowed = 1.2 * relative_error(stock, transformers.DynamicCache()) + 1e-5
    assert relative_error(ours, cache) < allowed
    assert relative_error(ours, transformers.DynamicCache()) < allowed
    assert cache.nbytes == 2 * 2 * 2 * 96 * 16 * min(dtype.itemsize, 4)


@pytest.mark.parametrize(
    ("dtype", "row_bytes", "allowed"),
    [(torch.float16, 64, 3e-3), ("int8", 40, 0.05), ("float8_e4m3fn", 40, 0.2), (("int8", "int4"), 40, 0.15)],
    ids=str,
)
def test_a_cache_in_another_format(dtype, row_bytes, allowed):
    _, ours = pair()
    cache = NumKVCache(ours.config, dtype=dtype)
    assert allowed / 20 < relative_error(ours, cache) < allowed
    assert cache.nbytes == 2 * 2 * 96 * row_bytes


@pytest.mark.parametrize("compression", [None, SnapKV(6, 2)], ids=["whole", "compressed"])
def test_a_pass_that_is_interrupted_between_layers_is_forgotten(compression):
    def stop(*_):
        raise KeyboardInterrupt

    (_, ours), inputs = pair(), prompts(9, 4)
    cache, untouched = (NumKVCache(ours.config, compression=compression) for _ in range(2))
    for ids, mask in (inputs["input_ids"], inputs["attention_mask"]), (TOKEN, MASK):
        longer = [torch.nn.functional.pad(each, (0, 70), value=1) for each in (ids, mask)]
        with ours.model.layers[1].register_forward_pre_hook(stop), pytest.raises(KeyboardInterrupt):
            logits(ours, longer[0], cache, longer[1])
        assert torch.equal(logits(ours, ids, cache, mask), logits(ours, ids, untouched, mask))


@pytest.mark.parametrize(("layers", "attended"), [(2, [0, 1]), (3, [0, 2])], ids=["another's config", "a gap"])
def test_a_model_that_never_attends_in_some_layer_is_not_taken_for_an_interrupted_one(layers, attended):
    model = build("llama", "numkv", num_hidden_layers=layers)
    model.model.layers = torch.nn.ModuleList(model.model.layers[layer] for layer in attended)
    with pytest.raises(numkv.InvalidArgumentError, match="only 2 of 3 layers"):
        generate(model, prompts(5), NumKVCache(transformers.LlamaConfig(num_hidden_layers=3)))


TOKEN, MASK = torch.ones(2, 1, dtype=torch.long), prompts(10, 5)["attention_mask"]
REFUSALS = {
    "attn_implementation": lambda model, cache: logits(pair()[0], TOKEN, cache, MASK),
    "batch_repeat_interleave": lambda model, cache: logits(model, TOKEN[:1], cache),
    "marked as padding": lambda model, cache: logits(model, TOKEN, cache),
    "must fit": lambda model, cache: logits(model, TOKEN, cache, torch.zeros(2, 1, 1, 9)),
    "output_attentions": lambda model, cache: model(TOKEN, MASK, past_key_values=cache, output_attentions=True),
    "temperature.*unknown": lambda model, cache: model(TOKEN, MASK, past_key_values=cache, temperature=0.0),
    "model.eval": lambda model, cache: logits(build("llama", "numkv", attention_dropout=0.1).train(), TOKEN, cache),
    "only 9 can be removed": lambda model, cache: cache.crop(-10),
    "negative or 0": lambda model, cache: cache.crop(3),
    r"beam_idx\[1\] is 2": lambda model, cache: cache.reorder_cache(torch.tensor([1, 2])),
    "config with 2 layers": lambda model, cache: cache.update(None, None, 2),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refused_call_changes_nothing(message):
    _, ours = pair()
    cache = NumKVCache(ours.config)
    ours(**prompts(9, 4), past_key_values=cache)
    untouched = copy.deepcopy(cache)
    with pytest.raises(numkv.InvalidArgumentError, match=message):
        REFUSALS[message](ours, cache)
    assert torch.equal(logits(ours, TOKEN, cache, MASK), logits(ours, TOKEN, untouched, MASK))


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ("llama", {"dtype": "int3"}, "dtype is 'int3'"),
        ("llama", {"dtype": torch.int32}, "dtype is 'int32'"),
        ("llama", {"compression": SnapKV}, "compression is"),
        ("mistral", {"compression": SnapKV()}, "no layer has full attention"),
        ("mamba", {"compression": SnapKV()}, "no layer attends"),
        ("llama", {"rollback": -1}, "rollback is -1"),
        ("deepseek_v3", {"dtype": ("int8", "int4")}, "latent"),
        ("t5", {}, "decoder-only"),
        ("deepseek_v32", {}, "sparse attention"),
        ("minimax", {}, "class of its own"),
        ("rwkv", {}, "'rwkv'"),
        ("resnet", {}, "not that of a language model"),
        (None, {}, "must be a model's `config`"),
    ],
)
def test_what_the_cache_cannot_serve_is_refused_at_once(config, options, message):
    with pytest.raises(numkv.InvalidArgumentError, match=message):
        NumKVCache(config and transformers.AutoConfig.for_model(config), **options)


def test_a_model_with_attention_of_its_own_is_refused():
    with pytest.raises(numkv.InvalidArgumentError, match="computes with its mask itself"):
        build("bloom", "numkv")(**prompts(5))


def test_a_model_that_picks_its_attention_from_a_table_is_refused():
    settings = {"attention_types": [[["global", "local"], 1]], "num_layers": 2}
    with pytest.raises(numkv.InvalidArgumentError, match="gpt_neo has only attention of its own"):
        build("gpt_neo", "numkv", **settings)
    assert build("gpt_neo", "eager", **settings)(**prompts(5)).logits.shape == (1, 5, 97)


def test_keywords_that_mean_nothing_to_attention_are_passed_over():
    (stock, ours), inputs = pair(), prompts(5)
    others = {"token_type_ids": inputs["attention_mask"], "output_hidden_states": True, "output_attentions": False}
    actual = ours(**inputs, **others, unknown_but_absent=None).logits
    torch.testing.assert_close(actual, stock(**inputs).logits, atol=2e-4, rtol=0)


def test_a_compiled_model():
    traced, inputs = [], prompts(9, 4)

    def compiler(graph, examples):
        traced.extend(node.stack_trace or "" for node in graph.graph.nodes)
        return graph.forward

    stock, ours = (build("llama", name, num_hidden_layers=1) for name in ("eager", "numkv"))
    ours.forward = torch.compile(ours.forward, backend=compiler)
    try:
        actual = generate(ours, inputs, NumKVCache(ours.config), max_new_tokens=2)
    finally:
        torch.compiler.reset()
    assert_same_generation(actual, generate(stock, inputs, max_new_tokens=2))
    assert traced
    assert not any(str(PACKAGE) in trace for trace in traced)


def test_a_forward_pass_needs_no_no_grad_but_a_backward_pass_is_refused():
    stock, ours = pair("gpt_oss")
    for cache in None, NumKVCache(ours.config):
        with torch.enable_grad():
            result = ours(**prompts(5), past_key_values=cache).logits
            torch.testing.assert_close(result, stock(**prompts(5)).logits, atol=2e-4, rtol=0)
            with pytest.raises(numkv.InvalidArgumentError, match="no gradient"):
                result.sum().backward()


def test_without_torch_the_import_says_what_to_install():
    program = "import sys; sys.modules['torch'] = None; import numkv.compat.transformers"
    error = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False).stderr
    assert "BackendUnavailableError" in error
    assert "pip install torch '.[transformers]'" in error

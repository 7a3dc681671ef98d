"""Every setting of a `GenerationConfig` is honoured as `model.generate` honours it, or is refused by name."""

import functools

import pytest

from numkv import DTypeError, InvalidArgumentError, KVCache

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from support.architectures import one_thread  # noqa: E402
from support.generation import random_prompts, stock_replies  # noqa: E402
from support.model_pairs import build  # noqa: E402
from transformers import GenerationConfig  # noqa: E402

from numkv.compat.transformers import generate  # noqa: E402

PROMPTS, NEW_TOKENS = random_prompts(30, 1, 12), 10
llama = functools.cache(lambda: build("llama", "sdpa"))


@pytest.fixture(autouse=True)
def _one_thread():
    with one_thread():
        yield


def replies(prompts=PROMPTS, model=None, cache=None, **settings):
    config = GenerationConfig(**settings)
    return generate(model or llama(), prompts, max_new_tokens=NEW_TOKENS, cache=cache, generation_config=config)


# Each is made from the tokens of the plain replies, so that it changes one.
GREEDY = {
    "eos_token_id": lambda plain: {"eos_token_id": [plain[0][3], plain[1][0]]},
    "min_new_tokens": lambda plain: {"eos_token_id": plain[0][1], "min_new_tokens": 4, "min_length": 99},
    "min_length": lambda plain: {"eos_token_id": [plain[0][3], plain[1][1]], "min_length": 8},
    "exponential_decay_length_penalty": lambda _: {"eos_token_id": 5, "exponential_decay_length_penalty": (2, 2.0)},
    "repetition_penalty": lambda _: {"repetition_penalty": 3.0},
    "encoder_repetition_penalty": lambda _: {"encoder_repetition_penalty": 3.0},
    "no_repeat_ngram_size": lambda _: {"no_repeat_ngram_size": 1},
    "encoder_no_repeat_ngram_size": lambda _: {"encoder_no_repeat_ngram_size": 1},
    "bad_words_ids": lambda plain: {"bad_words_ids": [plain[0][2:4]]},
    "sequence_bias": lambda plain: {"sequence_bias": [[[plain[2][1], 7], 50.0]]},
    "suppress_tokens": lambda plain: {"suppress_tokens": plain[1][:2]},
    "begin_suppress_tokens": lambda plain: {"begin_suppress_tokens": [reply[0] for reply in plain]},
    "forced_bos_token_id": lambda _: {"forced_bos_token_id": 4, "remove_invalid_values": True},
    "forced_eos_token_id": lambda _: {"forced_eos_token_id": 4, "renormalize_logits": True},
    "watermarking_config": lambda _: {"watermarking_config": transformers.WatermarkingConfig(bias=5.0)},
}
SAMPLED = {"temperature": 0.3, "top_k": 3, "top_p": 0.4, "min_p": 0.4, "top_h": 0.3, "typical_p": 0.3}
SAMPLED |= {"epsilon_cutoff": 0.05, "eta_cutoff": 0.9}
ALSO_HONOURED = {"do_sample", "remove_invalid_values", "renormalize_logits", "prefill_chunk_size"}
UNNEEDED = {"pad_token_id", "bos_token_id", "decoder_start_token_id", "transformers_version"}


@pytest.mark.parametrize("name", GREEDY)
def test_greedy_settings_give_the_stock_tokens(name):
    settings = GREEDY[name](plain := replies())
    assert replies(**settings) == stock_replies(llama(), PROMPTS, NEW_TOKENS, **settings) != plain


@pytest.mark.parametrize("name", SAMPLED)
def test_one_prompt_draws_the_stock_sample(name):
    def seeded(call, *args, **settings):
        torch.manual_seed(1)
        return call(*args, do_sample=True, **settings)

    settings = {name: SAMPLED[name]}
    ours, plain = seeded(replies, PROMPTS[:1], **settings), seeded(replies, PROMPTS[:1])
    assert ours == seeded(stock_replies, llama(), PROMPTS[:1], NEW_TOKENS, **settings) != plain


def test_samples_follow_the_seed_whatever_the_pool():
    def sample(seed, blocks):
        torch.manual_seed(seed)
        return replies(PROMPTS[:1] * 4, cache=KVCache(2, 2, 16, num_blocks=blocks, dtype="float32"), do_sample=True)

    first = sample(0, 40)
    assert sample(0, 40) == sample(0, 4) == first != sample(1, 40)
    assert len(set(map(tuple, first))) == 4
    assert replies(do_sample=True) != replies(do_sample=True)


def test_the_models_own_settings_count_where_none_is_given():
    model = build("llama", "sdpa")
    own = {"eos_token_id": replies()[0][4], "repetition_penalty": 2.0, "max_length": 5, "use_cache": False}
    model.generation_config = GenerationConfig(**own, cache_implementation="hybrid", chat_format="chatml")
    assert generate(model, PROMPTS, max_new_tokens=NEW_TOKENS) == stock_replies(model, PROMPTS, NEW_TOKENS)
    expected = stock_replies(model, PROMPTS, NEW_TOKENS, repetition_penalty=1.0)
    assert replies(model=model, repetition_penalty=1.0) == expected
    model.generation_config.num_beams = 2
    with pytest.raises(InvalidArgumentError, match="num_beams=2"):
        generate(model, PROMPTS, max_new_tokens=1)


OTHERS = sorted({*vars(GenerationConfig()), "temprature"} - {*GREEDY, *SAMPLED, *ALSO_HONOURED, *UNNEEDED})


@pytest.mark.parametrize("name", [name for name in OTHERS if not name.startswith("_")])
def test_every_other_setting_is_refused_by_name(name):
    config = GenerationConfig(do_sample=True)
    setattr(config, name, {"cache_implementation": "static", "use_cache": False, "early_stopping": True}.get(name, 3))
    with pytest.raises(InvalidArgumentError, match=f"^generation_config .*{name}") as caught:
        generate(llama(), PROMPTS, max_new_tokens=1, generation_config=config)
    assert caught.value.arg == "generation_config"


def test_settings_that_ask_for_nothing_are_accepted():
    neutral = {"num_beams": 1, "use_cache": True, "output_logits": False, "guidance_scale": 1.0, "length_penalty": 1.0}
    assert replies(**neutral, max_new_tokens=NEW_TOKENS, pad_token_id=3, bos_token_id=4) == replies()


def test_a_bad_config_is_refused_before_any_work():
    with pytest.raises(InvalidArgumentError, match=r"^generation_config .*`temperature`"):
        replies([], do_sample=True, temperature=0.0)
    with pytest.raises(DTypeError, match="is a dict, but must be a GenerationConfig"):
        generate(llama(), PROMPTS, max_new_tokens=1, generation_config={"do_sample": True})


@pytest.mark.parametrize(
    "settings",
    [
        {"bad_words_ids": [[500]]},
        {"sequence_bias": [[[500], 1.0]]},
        {"forced_eos_token_id": 500},
        {"exponential_decay_length_penalty": (1, 2.0)},
    ],
)
def test_tokens_that_the_model_lacks_are_refused_before_any_work(settings):
    with pytest.raises(InvalidArgumentError, match=r"^generation_config is refused by Transformers"):
        replies([], **settings)

"""`numkv.compat.transformers.generate` beside `model.generate`, which gets one prompt at a time."""

import collections
from unittest import mock

import numpy as np
import torch
from transformers import GenerationConfig

from numkv import InvalidArgumentError
from numkv.compat.transformers import _sampling, generate
from support.architectures import VOCABULARY


def random_prompts(*lengths, shared=0, seed=0):
    rng = np.random.default_rng(seed)
    prefix = rng.integers(3, VOCABULARY, shared).tolist()
    return [prefix + rng.integers(3, VOCABULARY, length).tolist() for length in lengths]


def stock_output(model, prompt, new_tokens, **settings):
    ids, settings = torch.tensor([prompt]), {"do_sample": False, "use_cache": True} | settings
    settings |= {"max_new_tokens": new_tokens, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **settings)


def stock_replies(model, prompts, new_tokens, **settings):
    return [stock_output(model, each, new_tokens, **settings).sequences[0, len(each) :].tolist() for each in prompts]


def replies_and_logits(model, prompts, new_tokens, cache=None, **settings):
    """The prompts must differ."""
    logits, choose = collections.defaultdict(list), _sampling.Sampler.choose

    def noting(sampler, request, row):
        logits[tuple(request.prompt)].append(row.clone())
        return choose(sampler, request, row)

    with mock.patch.object(_sampling.Sampler, "choose", noting):
        config = GenerationConfig(**settings)
        replies = generate(model, prompts, max_new_tokens=new_tokens, cache=cache, generation_config=config)
    return replies, [torch.stack(logits[tuple(prompt)]) for prompt in prompts]


def assert_as_stock(model, prompts, new_tokens, cache=None, atol=1e-3, **settings):
    replies, logits = replies_and_logits(model, prompts, new_tokens, cache, **settings)
    settings.pop("prefill_chunk_size", None)
    for prompt, reply, rows in zip(prompts, replies, logits, strict=True):
        expected = stock_output(model, prompt, new_tokens, **settings)
        torch.testing.assert_close(rows[0].float(), expected.logits[0][0], atol=atol, rtol=0)
        assert reply == expected.sequences[0, len(prompt) :].tolist()
        torch.testing.assert_close(rows.float(), torch.cat(expected.logits), atol=atol, rtol=0)


def check_batching(model):
    """Asserts that hits, chunks and packing give the stock logits. Returns None, or the refusal."""
    prompts = [*random_prompts(3, 21, shared=18), *random_prompts(1, 5, seed=1)]
    try:
        assert_as_stock(model, prompts, 3, prefill_chunk_size=20)
    except InvalidArgumentError as error:
        return error
    return None

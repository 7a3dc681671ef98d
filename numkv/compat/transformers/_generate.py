"""`generate`: the checks of its arguments, and its loop."""

import math
import re
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from tqdm.auto import tqdm  # type: ignore[import-untyped]
from transformers import GenerationConfig, PreTrainedConfig

from numkv.checks.indices import as_vector, check_range, describe_range
from numkv.checks.scalars import as_flag, as_size
from numkv.compat.transformers._internals import attending_with
from numkv.compat.transformers._layers import OWN_CACHE
from numkv.compat.transformers._packed import Runner, unserved
from numkv.compat.transformers._sampling import Sampler
from numkv.core.errors import BoundsError, DeviceError, DTypeError, InvalidArgumentError
from numkv.core.headroom import memory_room
from numkv.models.config import layers_of
from numkv.models.footprint import Load, layout_of, pool_bytes
from numkv.models.layers import AttentionLayer, Layer, StateLayer, state_of
from numkv.sequences.kvcache import KVCache
from numkv.sequences.scheduler import CHUNK_SIZE, MAX_RUNNING, Request, Scheduler

_RESTARTS = "Transformers starts its scan from zeros in each chunk of a prompt"
# What no forward pass shows.
_UNSERVED = {
    **dict.fromkeys(("falcon_mamba", "jamba", "mamba", "zamba"), _RESTARTS),
    **{kind: f"it keeps {what}" for kind, what in OWN_CACHE.items()},
}
_POSITION_TABLE = re.compile(r"\.(wpe|embed_positions|position_embeddings|pos_encoding)\b")
_turns: weakref.WeakKeyDictionary[Any, threading.RLock] = weakref.WeakKeyDictionary()


def generate(
    model: Any,
    prompts: Any,
    *,
    max_new_tokens: int,
    cache: KVCache | None = None,
    generation_config: GenerationConfig | None = None,
    progress: bool = False,
) -> list[list[int]]:
    """Each prompt's new token ids, in order, with the end token if one came. `prompts` are lists of token ids.

    The prompts are batched with no padding, and what they share is computed once. `cache` is a
    `KVCache.from_config(model.config, ...)`, which brings its format, policy and store, and keeps its prefixes
    between calls; by default it is one in the model's dtype that fits. Sampling and stopping follow
    `generation_config`, and where that is silent, the model's own. A setting that is not honoured is refused.
    `progress` shows a bar with the tokens per second.

    The model needs no preparation, and is left as it was. So are the cache's own sequences, even after an error.
    """
    layers, count = _layers_of(model), as_size("max_new_tokens", max_new_tokens)
    sampler, progress = Sampler(model, generation_config, count), as_flag("progress", progress)
    chunk_size = CHUNK_SIZE if sampler.chunk_size is None else as_size("prefill_chunk_size", sampler.chunk_size)
    prompts = _as_prompts(prompts, model, count)
    if cache is not None:
        _check_cache(cache, layers, model.device)
    if not prompts:
        return []
    if cache is None:
        cache = _new_cache(model, layers, [len(prompt) + count for prompt in prompts], chunk_size)

    turn = _turns.setdefault(model, threading.RLock())  # or one thread would put back the attention under another
    with turn, attending_with("numkv", model), torch.no_grad(), Scheduler(cache, chunk_size=chunk_size) as scheduler:
        added = {}
        for index in sorted(range(len(prompts)), key=prompts.__getitem__):  # Those that begin alike follow each other.
            try:
                added[index] = scheduler.add(prompts[index], count, sampler.end_tokens)
            except BoundsError as error:
                raise BoundsError("prompts", error.reason.replace("prompt_ids", f"prompts[{index}]")) from None
        requests = [added[index] for index in range(len(prompts))]
        sampler.seed(requests)
        with tqdm(total=len(requests), unit="prompt", miniters=0, disable=not progress) as bar:
            _serve(scheduler, Runner(model, layers, cache), sampler, bar)
    return [request.reply for request in requests]


def _serve(scheduler: Scheduler, runner: Runner, sampler: Sampler, bar: Any) -> None:
    started, computed, new = time.perf_counter(), 0, 0
    while chunks := scheduler.schedule():
        logits = runner.logits(chunks)
        due: list[Request] = [*filter(scheduler.is_due, chunks)]
        for request in due:
            scheduler.append(request, sampler.choose(request, logits[request]))
            if request.finished:
                sampler.forget(request)
        computed, new, seconds = (
            computed + sum(map(len, chunks.values())),
            new + len(due),
            time.perf_counter() - started,
        )
        bar.set_postfix_str(f"{computed / seconds:.0f} tokens/s computed, {new / seconds:.1f} tokens/s new", False)
        bar.update(sum(request.finished for request in due))


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.") if dtype in (torch.float16, torch.bfloat16) else "float32"


def _layers_of(model: Any) -> list[Layer]:
    config = getattr(model, "config", None)
    if not isinstance(config, PreTrainedConfig) or getattr(model, "generation_config", None) is None:
        raise DTypeError("model", f"model is a {type(model).__name__}, but must be a causal model of Transformers")
    if reason := _UNSERVED.get(config.get_text_config(decoder=True).model_type):
        raise unserved(model, reason)
    settings = config.to_dict()
    for each in settings, settings.get("text_config") or {}:  # `model.to(dtype)` does not tell the config.
        each["dtype"] = _name_of(model.dtype)
    try:
        return layers_of(settings)
    except InvalidArgumentError as error:
        raise unserved(model, f"its {error.reason}") from None


def _rope_limits(rope: Any, context: int) -> Iterator[int]:
    """The lengths beyond which a model rotates every token by how long the longest sequence in its pass is."""
    if isinstance(rope, Mapping):
        if "dynamic" in (kind := str(rope.get("rope_type"))):
            yield context
        elif kind == "longrope" or "long_mscale" in rope:
            yield rope.get("original_max_position_embeddings", context)
        for of_some_layers in rope.values():
            yield from _rope_limits(of_some_layers, context)


def _longest(model: Any) -> tuple[float, str]:
    """The most tokens that a sequence may have, and why."""
    text = model.config.get_text_config(decoder=True)
    rope, context = getattr(text, "rope_parameters", None), getattr(text, "max_position_embeddings", 0)
    tensors = chain(model.named_parameters(), model.named_buffers())
    if context and not rope and any(_POSITION_TABLE.search(name) for name, _ in tensors):
        return context, f"this {text.model_type} model has a table of only {context} positions"
    limit = min(_rope_limits(rope, context), default=math.inf)
    return limit, f"the rope of this {text.model_type} model changes with the length beyond {limit}"


def _as_prompts(given: Any, model: Any, new_tokens: int) -> list[list[int]]:
    if isinstance(given, str | bytes | Mapping) or not hasattr(given, "__iter__"):
        raise DTypeError("prompts", f"prompts is a {type(given).__name__}, but must be a list of lists of token ids")
    prompts, size, (limit, reason) = [], len(model.get_input_embeddings().weight), _longest(model)
    for index, prompt in enumerate(given):
        try:
            arg = f"prompts[{index}]"
            ids = check_range(arg, as_vector(arg, prompt), size, describe_range("the model", "tokens", size))
        except InvalidArgumentError as error:
            raise type(error)("prompts", error.reason) from None
        if not len(ids):
            raise InvalidArgumentError("prompts", f"{arg} is empty, but must have at least one token")
        if len(ids) + new_tokens - 1 > limit:
            raise BoundsError("prompts", f"{arg} has {len(ids)} tokens, and {new_tokens} are to follow, but {reason}")
        prompts.append(ids.tolist())
    return prompts


def _holds(given: Layer, wanted: Layer) -> bool:
    """Keys may have any format, but a state must lose no bits."""
    if isinstance(given, StateLayer) and isinstance(wanted, StateLayer):
        widened = {name: (shape, "float32") for name, (shape, _) in wanted.arrays.items()}
        return given in (wanted, StateLayer(**widened))
    if isinstance(given, AttentionLayer) and isinstance(wanted, AttentionLayer):
        plain = [
            replace(each, value_dim=each.value_dim or each.head_dim, dtype=None, state=None) for each in (given, wanted)
        ]
        return plain[0] == plain[1] and _holds(state_of(given), state_of(wanted))
    return given == wanted


def _check_cache(cache: Any, layers: list[Layer], device: torch.device) -> None:
    hint = "make it with KVCache.from_config(model.config, ...)"
    if not isinstance(cache, KVCache):
        raise DTypeError("cache", f"cache is a {type(cache).__name__}, but must be a KVCache: {hint}")
    if cache.num_layers != len(layers):
        raise InvalidArgumentError("cache", f"cache has {cache.num_layers} layers, but the model {len(layers)}: {hint}")
    for index, (given, wanted) in enumerate(zip(cache.layers, layers, strict=True)):
        if not _holds(given, wanted):
            raise InvalidArgumentError("cache", f"cache has {given} in layer {index}, but the model {wanted}: {hint}")
    if torch.device(cache.device).type != device.type:
        raise DeviceError("cache", f"cache is on {cache.device}, but the model is on {device}")


def _new_cache(model: Any, layers: list[Layer], lengths: list[int], chunk_size: int) -> KVCache:
    """With room for all that can run at once, if that takes at most a quarter of the free memory."""
    dtype, device = _name_of(model.dtype), model.device
    layout = layout_of(layers, dtype, 16)
    needs = [pool_bytes(layout, Load(each, rollback=0, chunk=chunk_size)) for each in sorted(lengths)[-MAX_RUNNING:]]
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else memory_room()
    max_bytes = max(min(sum(needs), free // 4), needs[-1])
    return KVCache.from_layers(layers, max_bytes=max_bytes, dtype=dtype, rollback=0, device=str(device))

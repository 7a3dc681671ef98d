"""Choosing tokens as a `GenerationConfig` says, and refusing what else it may say."""

from typing import Any, NoReturn

import numpy as np
import torch
from transformers import GenerationConfig

from numkv.compat.transformers._internals import completed, default_settings, logits_processors
from numkv.core.errors import DTypeError, InvalidArgumentError
from numkv.sequences.scheduler import Request

_HONOURED = {
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("repetition_penalty", "no_repeat_ngram_size", "encoder_repetition_penalty", "encoder_no_repeat_ngram_size"),
    *("bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens", "watermarking_config"),
    *("forced_bos_token_id", "forced_eos_token_id", "remove_invalid_values", "renormalize_logits"),
    *("eos_token_id", "min_length", "min_new_tokens", "exponential_decay_length_penalty", "prefill_chunk_size"),
    *("pad_token_id", "bos_token_id", "decoder_start_token_id", "transformers_version"),  # which nothing here needs
}
_REFUSED = {
    "each prompt gets one greedy or sampled reply": """num_beams num_beam_groups num_return_sequences penalty_alpha
        dola_layers constraints force_words_ids guidance_scale""",
    "there are no drafts": "use_mtp prompt_lookup_num_tokens assistant_early_exit is_assistant",
    "there is no tokenizer": "stop_strings token_healing",
    "a reply ends only at an end token or at max_new_tokens": "max_time",
    "only tokens are returned": """return_dict_in_generate output_scores output_logits output_attentions
        output_hidden_states""",
}
_WHY = {name: why for why, names in _REFUSED.items() for name in names.split()}
_NEUTRAL = {"guidance_scale": 1, "penalty_alpha": 0, "cache_implementation": "dynamic"}
_SWITCHES = {"use_mtp", "is_assistant", "token_healing", "output_logits", "output_attentions", "output_hidden_states"}


def _refuse(reason: str) -> NoReturn:
    raise InvalidArgumentError("generation_config", f"generation_config {reason}")


def _check_settings(config: GenerationConfig, own: GenerationConfig, max_new_tokens: int) -> None:
    """The model's `own` config may also say how `model.generate` is to work, and how long, which is not our matter."""
    neutral = default_settings() | _NEUTRAL | dict.fromkeys(_SWITCHES, False) | {"max_new_tokens": max_new_tokens}
    for name, value in vars(config).items():
        if name.startswith("_") or name in _HONOURED or value is None or value == neutral.get(name):
            continue
        if name in _WHY or value != getattr(own, name, None):
            why = "the argument max_new_tokens says that" if name in ("max_length", "max_new_tokens") else None
            why = _WHY.get(name) or why or "it has no meaning here"
            _refuse(f"has {name}={value!r}, which generate does not honour: {why}")


class Sampler:
    """Each request has processors and random numbers of its own, so its reply does not depend on its neighbours."""

    def __init__(self, model: Any, given: Any, max_new_tokens: int) -> None:
        if not isinstance(given, GenerationConfig | None):
            reason = f"generation_config is a {type(given).__name__}, but must be a GenerationConfig"
            raise DTypeError("generation_config", reason)
        try:
            config = completed(model, given)
            _check_settings(config, model.generation_config, max_new_tokens)
            # Processors check their tokens only when they are called. This reply's first token is also its last.
            processors = logits_processors(model, config, ids := torch.zeros((1, 16), dtype=torch.long), 1)
            processors(ids, torch.zeros((1, model.config.get_text_config(decoder=True).vocab_size)))
        except InvalidArgumentError:
            raise
        except (ValueError, TypeError, IndexError, RuntimeError) as error:
            _refuse(f"is refused by Transformers: {error}")
        self._model, self._config, self._is_plain = model, config, not processors
        self.end_tokens: list[int] = [] if config.eos_token_id is None else np.ravel(config.eos_token_id).tolist()
        self.chunk_size: int | None = config.prefill_chunk_size
        self._seeds: dict[Request, int] = {}
        self._generators: dict[Request, torch.Generator] = {}
        self._processors: dict[Request, tuple[Any, torch.Tensor]] = {}

    def seed(self, requests: list[Request]) -> None:
        """From torch's generator. One request alone draws from that itself, just as in `model.generate`."""
        if self._config.do_sample and len(requests) > 1:
            self._seeds = dict(zip(requests, torch.randint(2**62, (len(requests),)).tolist(), strict=True))

    def choose(self, request: Request, logits: torch.Tensor) -> int:
        scores = logits.to("cpu", torch.float32)[None]
        if not self._is_plain:
            scores = self._processed(request, scores)
        if not self._config.do_sample:
            return int(scores.numpy().argmax())  # several times as fast as torch's
        if request in self._seeds:
            self._generators[request] = torch.Generator().manual_seed(self._seeds.pop(request))
        return int(torch.multinomial(scores.softmax(-1), 1, generator=self._generators.get(request)))

    def _processed(self, request: Request, scores: torch.Tensor) -> torch.Tensor:
        if request in self._processors:
            processors, ids = self._processors[request]
            ids = torch.cat([ids, torch.tensor([request.reply[-1:]])], dim=1)
        else:
            ids = torch.tensor([request.prompt])
            processors = logits_processors(self._model, self._config, ids, request.max_new_tokens)
        self._processors[request] = processors, ids
        return processors(ids, scores)

    def forget(self, request: Request) -> None:
        self._processors.pop(request, None)
        self._generators.pop(request, None)

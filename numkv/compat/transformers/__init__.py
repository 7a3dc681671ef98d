"""Hugging Face Transformers on numkv's kernels. Importing this registers `attn_implementation="numkv"`.

model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="numkv")
model.generate(**inputs, cache=NumKVCache(model.config, dtype="int8"))
outputs = generate(model, prompts, max_new_tokens=100)
"""

from functools import partial

from numkv.core.errors import BackendUnavailableError

try:
    import torch  # Transformers imports without it, and fails later.
    from transformers import AttentionInterface, AttentionMaskInterface
except ImportError as error:
    raise BackendUnavailableError(
        f"numkv.compat.transformers needs torch and Transformers ({error}): pip install torch '.[transformers]'"
    ) from error

from numkv.compat.transformers._attention import attention_forward
from numkv.compat.transformers._cache import NumKVCache, restart_if_dropped
from numkv.compat.transformers._generate import generate
from numkv.compat.transformers._internals import amend_longrope_inputs, on_approval, refuse_in_attention_tables
from numkv.compat.transformers._masks import Visibility

__all__ = ["NumKVCache", "generate"]

# torch.compile cannot follow calls into Numba's kernels, so it runs these as they are.
AttentionInterface.register("numkv", torch.compiler.disable(attention_forward))
AttentionMaskInterface.register("numkv", torch.compiler.disable(Visibility.describe))
on_approval("numkv", partial(refuse_in_attention_tables, "numkv"), partial(amend_longrope_inputs, restart_if_dropped))

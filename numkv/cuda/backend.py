"""`numkv.core.backend.Backend` for one GPU."""

import functools
import importlib
from typing import Any

from numkv.cuda.runtime import driver, memory

_MODULES = {
    "LONGEST": "attention",
    "scatter": "kernels.write",
    "write_kv": "kernels.write",
    "write_tiles": "kernels.tiles",
    "read_kv": "kernels.write",
    "copy_blocks": "kernels.blocks",
    "attend": "attention",
    "attention_mass": "attention",
    "attention_scores": "attention",
    "merge_attention": "kernels.merge",
    "apply_rope": "kernels.rope",
    "transform": "kernels.transform",
}


class CudaBackend:
    """New arrays are made on this GPU. An operation runs where its arrays are, and is imported when first used."""

    INTERLEAVES = False  # A lane loads adjacent channels of one key.

    def __init__(self, ordinal: int) -> None:
        driver.require()
        with driver.use_device(ordinal):  # Refuses a GPU that is missing or too old.
            self.empty = functools.partial(memory.empty, ordinal=ordinal)
            self.zeros = functools.partial(memory.zeros, ordinal=ordinal)
            self.from_host = functools.partial(memory.from_host, ordinal=ordinal)

    def __getattr__(self, name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(name)
        operation = getattr(importlib.import_module(f"numkv.cuda.{_MODULES[name]}"), name)
        setattr(self, name, operation)
        return operation

"""A model's settings, each checked when it is read. One that is needed and missing is refused by name."""

from collections.abc import Mapping
from typing import Any

from numkv.core.errors import InvalidArgumentError

_LARGEST_SIZE = 2**20
_LARGEST = {"max_position_embeddings": 2**61, "sliding_window": 2**61, "attention_chunk_size": 2**61}
_OTHER_NAMES = {
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads", "attention_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_head_kv", "multi_query_group_num"),
    "hidden_size": ("n_embd", "d_model", "n_embed", "emb_dim"),
    "head_dim": ("kv_channels", "dim_head"),
    "max_position_embeddings": ("n_positions", "max_seq_len", "seq_length", "model_max_length"),
    "layer_types": ("layers_block_type",),
}


def refused(reason: str) -> InvalidArgumentError:
    return InvalidArgumentError("config", f"config {reason}")


class Settings:
    """`defaults` stand for what `given` leaves out under every name. A null is not left out: it means "none"."""

    def __init__(self, given: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> None:
        self.given, self._defaults = given, defaults or {}

    def __or__(self, changes: Mapping[str, Any]) -> "Settings":
        replaced = {other for name in changes for other in _OTHER_NAMES.get(name, ())}
        kept = {name: value for name, value in self.given.items() if name not in replaced}
        return Settings(kept | dict(changes), self._defaults)

    def _find(self, name: str) -> tuple[str, Any]:
        found = [(each, self.given[each]) for each in (name, *_OTHER_NAMES.get(name, ())) if each in self.given]
        if not found:
            return name, self._defaults.get(name)
        return next((pair for pair in found if pair[1] is not None), found[0])

    def missing(self, name: str) -> InvalidArgumentError:
        kind = self.given.get("model_type")
        why = f", and numkv does not know its value for model_type {kind!r}" if kind else ""
        return refused(f"has no {name}{why}: add it, or save it whole with to_json_file(path, use_diff=False)")

    def get(self, name: str) -> Any:
        return self._find(name)[1]

    def optional_size(self, name: str, least: int = 1) -> int | None:
        (called, given), most = self._find(name), _LARGEST.get(name, _LARGEST_SIZE)
        if given is not None and (type(given) not in (int, float) or not least <= given <= most or given % 1):
            raise refused(f"has {called} {given!r:.100}, but it must be a whole number from {least} to {most}")
        return None if given is None else int(given)

    def nullable_size(self, name: str, least: int = 1) -> int | None:
        """A size that may be null, but not left out."""
        if name not in self._defaults and not any(each in self.given for each in (name, *_OTHER_NAMES.get(name, ()))):
            raise self.missing(name)
        return self.optional_size(name, least)

    def size(self, name: str, least: int = 1) -> int:
        if (size := self.optional_size(name, least)) is None:
            raise self.missing(name)
        return size

    def flag(self, name: str) -> bool:
        if (given := self.get(name)) not in (None, True, False):
            raise refused(f"has {name} {given!r:.100}, but it must be true or false")
        return bool(given)

    def listed(self, name: str, kind: type[int] | type[str]) -> list[Any] | None:
        called, given = self._find(name)
        if given is not None and not (isinstance(given, list | tuple) and all(type(each) is kind for each in given)):
            items = "names" if kind is str else "whole numbers"
            raise refused(f"has {called} {given!r:.100}, but it must be a list of {items}")
        return None if given is None else list(given)

    def section(self, name: str) -> "Settings":
        if not isinstance(given := self.get(name) or {}, Mapping):
            raise refused(f"has {name} {given!r:.100}, but it must hold settings by name")
        return Settings({"model_type": self.given.get("model_type"), **given})

    @property
    def layers(self) -> range:
        return range(self.size("num_hidden_layers"))

    @property
    def heads(self) -> int:
        return self.size("num_attention_heads")

    @property
    def kv_heads(self) -> int:
        return self.nullable_size("num_key_value_heads") or self.heads

    @property
    def head_dim(self) -> int:
        if dim := self.nullable_size("head_dim"):
            return dim
        dim, spare = divmod(self.size("hidden_size"), self.heads)
        if not dim or (spare and not self._defaults.get("rounds_head_dim", True)):
            raise refused(f"has no head_dim, and its hidden_size is no multiple of its {self.heads} heads")
        return dim

    @property
    def dtype(self) -> str:
        name = str(self.get("dtype") or self.get("torch_dtype")).strip().lower().removeprefix("torch.")
        return name if name in ("float16", "bfloat16") else "float32"

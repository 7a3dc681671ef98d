"""Latent attention (MLA). The model caches one row for each token, and expands it into every head's keys and values.

The expansion is linear, so it can be applied to the queries and to the result instead, and attention then reads the
cached rows as they are. The model is handed back only its new rows, which reach attention expanded and unmarked: this
module remembers, for each thread, whose they are.
"""

import threading
import weakref
from typing import Any, NamedTuple

import torch

from numkv.core.errors import InvalidArgumentError

_thread = threading.local()


class Latents:
    """A layer's new rows between `update` and attention: `[B, 1, S, rank]`, and their rotary part `[B, 1, S, R]`."""

    def __init__(self, store: Any, layer: int, rows: torch.Tensor, rotary: torch.Tensor) -> None:
        self.store: Any = weakref.proxy(store)  # it holds these
        self.layer, self.rows, self.rotary = layer, rows, rotary
        _thread.latest = weakref.ref(self)

    @property
    def keys(self) -> torch.Tensor:
        return torch.cat([self.rows.detach(), self.rotary.detach()], dim=-1)


def expanded_into(key: torch.Tensor) -> Latents | None:
    """The rows that `key` was made from, unless it comes from another cache or none."""
    latest = vars(_thread).pop("latest", None)
    if latest is None or (latents := latest()) is None:
        return None
    rotary = key[:, :1, :, key.shape[3] - latents.rotary.shape[3] :]
    is_same = rotary.shape == latents.rotary.shape and torch.allclose(rotary, latents.rotary.to(key.dtype), 0, 0, True)
    return latents if is_same else None


class Expansion(NamedTuple):
    """The matrices that give each head's keys without their rotary part, and its values: `[H, D, rank]`."""

    keys: torch.Tensor
    values: torch.Tensor

    def into_queries(self, query: torch.Tensor) -> torch.Tensor:
        """`[B, H, S, D + R]` to `[B, H, S, rank + R]`."""
        plain, rotary = query.tensor_split([self.keys.shape[1]], dim=3)
        return torch.cat([torch.einsum("bhsd,hdr->bhsr", plain, self.keys), rotary], dim=3)

    def out_of(self, result: torch.Tensor) -> torch.Tensor:
        """`[B, S, H, rank]` to `[B, S, H, Dv]`."""
        return torch.einsum("bshr,hdr->bshd", result.to(self.values.dtype), self.values)


def expansion_of(module: torch.nn.Module, latents: Latents, value: torch.Tensor) -> Expansion:
    if (projection := getattr(module, "kv_b_proj", None)) is None:
        reason = f"{type(module).__name__} has no kv_b_proj to expand its latents: it needs the stock cache"
        raise InvalidArgumentError("past_key_values", f"past_key_values is a NumKVCache, but {reason}")
    rank = latents.rows.shape[3]
    if type(projection) is torch.nn.Linear:
        matrix = projection.weight
    else:  # quantised, or with an adapter
        matrix = projection(torch.eye(rank, dtype=latents.rows.dtype, device=latents.rows.device)).T
    by_head = matrix.detach().to(value.dtype).unflatten(0, (value.shape[1], -1))
    return Expansion(*by_head.tensor_split([-value.shape[3]], dim=1))

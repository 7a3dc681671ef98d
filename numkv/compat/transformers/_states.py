"""Recurrent states. Models update them in place, a batch at a time, so they stay in Transformers' own cache layers."""

import copy
from collections.abc import Iterator
from typing import Any

import torch


def _copied(value: Any, rows: torch.Tensor | None) -> Any:
    if isinstance(value, dict):
        return {key: _copied(each, rows) for key, each in value.items()}
    if isinstance(value, list):  # earlier states, which nothing changes
        return [each if rows is None else each[rows] for each in value]
    if not isinstance(value, torch.Tensor):
        return value
    return value.clone() if rows is None or not value.ndim else value[rows]


def copy_of(layer: Any, rows: torch.Tensor | None = None) -> Any:
    """With all its sequences, or these `rows`. A change works on copies, which count only if it succeeds."""
    copied = copy.copy(layer)
    vars(copied).update(_copied(vars(layer), rows))
    return copied


def tensors_of(layer: Any) -> Iterator[torch.Tensor]:
    yield from (each for each in (*layer.conv_states.values(), *layer.recurrent_states.values()) if each is not None)
    for history in getattr(layer, "recurrent_states_history", {}).values():
        yield from history


def croppable(layer: Any) -> int:
    """The columns that a layer has recorded, and so can take back."""
    if not layer.record_past:
        return 0
    inputs = [each.shape[-1] for each in layer.conv_states.values() if each is not None]
    seen = int(layer.get_seq_length())
    counts = [count if count >= seen else count - layer.conv_kernel_size[index] for index, count in enumerate(inputs)]
    histories = layer.recurrent_states_history.items()
    counts += [len(history) for index, history in histories if layer.recurrent_states[index] is not None]
    return min([seen, *counts])

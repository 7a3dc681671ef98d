"""What a `NumKVCache` holds, and how forward passes, which it sees a layer at a time, change it."""

from typing import Any

import numpy as np
import torch

from numkv.compat.transformers._forward import Attending, Contents, check_rows
from numkv.compat.transformers._internals import LinearAttentionLayer
from numkv.compat.transformers._latent import Latents
from numkv.compat.transformers._queries import as_tensor
from numkv.compat.transformers._states import copy_of, croppable, tensors_of
from numkv.core.errors import BoundsError, InvalidArgumentError
from numkv.models.layers import AttentionLayer, Layer, SharedLayer
from numkv.sequences.growing import GrowingCache

ATTEND = "attend"


class Forward:
    """A pass so far. `calls` are the layers' calls on the cache, each of which a pass makes once."""

    def __init__(self) -> None:
        self.calls: set[tuple[int, Any]] = set()
        self.attended: set[int] = set()
        self.states: dict[int, Any] = {}
        self.attending: Attending | None = None
        self.is_foreign = False

    @property
    def has_finished_states(self) -> bool:
        """Nothing marks a layer's last call, but the last recurrent layer makes those that all the others have made."""
        by_layer: dict[int, set[Any]] = {layer: set() for layer in self.states}
        for layer, call in self.calls:
            if call != ATTEND:
                by_layer[layer].add(call)
        *others, last = by_layer.values()
        return not others or set.intersection(*others) <= last


class Store:
    """`layers` have no states, and `state_counts` says how many of each sort the recurrent ones have.

    `depth` is the `num_hidden_layers` of the model's config.
    """

    _forward: Forward | None = None
    _ended: tuple[int, set[tuple[int, Any]]] | None = None  # the layer that ended the last pass, and that one's calls
    _recorded_from: int | None = None
    _has_warned = False  # It outlasts each `GrowingCache`.
    states_to_keep = 0
    prompt_length = announced = 0  # where the user says that the prompt ends, and where `generate` does
    latents: Latents | None = None

    def __init__(self, layers: list[Layer], state_counts: dict[int, int], depth: int | None, **options: Any) -> None:
        self.layers, self._state_counts, self._depth, self.options = layers, state_counts, depth, options
        self._attending = [index for index, layer in enumerate(layers) if layer is not None]
        if self._attending or options["compression"] is not None:
            self.empty_kv()  # which checks the options
        self.contents = Contents({})
        self.reset()

    def empty_kv(self) -> GrowingCache:
        if not self._attending:
            raise InvalidArgumentError("compression", "compression has nothing to compress: no layer attends")
        return GrowingCache(self.layers, **self.options)

    def __getstate__(self) -> dict[str, Any]:
        self.settle()
        return vars(self)

    def settle(self) -> Contents:
        """Forget any unfinished pass."""
        forward, self._forward, self._ended, self.latents = self._forward, None, None, None
        if forward is not None and forward.attending is not None:
            forward.attending.abandon()
            self._has_warned |= forward.attending.kv.has_warned
        return self.contents

    def reset(self) -> None:
        self.settle()
        was_recording = self.is_recording
        self.contents = Contents({index: LinearAttentionLayer(count) for index, count in self._state_counts.items()})
        if was_recording:
            self.record(self.states_to_keep)

    @property
    def width(self) -> int:
        if self._attending:
            return self.contents.columns.width
        return int(next(iter(self.contents.states.values())).get_seq_length())

    @property
    def rows(self) -> int:
        if self._attending:
            return len(self.contents.columns.lengths) if self.width else 0
        return next(map(len, tensors_of(next(iter(self.contents.states.values())))), 0)

    def _join(self, layer: int, call: Any) -> Forward:
        """The pass that a call belongs to. One that is repeated starts the next."""
        forward = self._forward
        if forward is not None and (layer, call) in forward.calls:
            self.settle()
            self._check_interrupted(forward, layer)
        if self._forward is None:
            self._forward, self._ended = Forward(), None
        self._forward.calls.add((layer, call))
        return self._forward

    def _check_interrupted(self, forward: Forward, layer: int) -> None:
        """A model that never reaches some layer must not be mistaken for one that was interrupted."""
        layers, done = sorted({*self._attending, *self._state_counts}), {*forward.attended, *forward.states}
        if forward.is_foreign or layer != layers[0] or not done <= set(layers[: len(done)]):
            saw = f"saw only {len(done)} of {len(layers)} layers in the last forward pass, which did not count"
        elif skipped := [
            index for index in self._attending if index < max(done, default=0) and index not in forward.attended
        ]:
            saw = f'saw no attention in layer {skipped[0]}, which needs attn_implementation="numkv"'
        elif len(forward.attended) == len(self._attending) and len(done) == len(layers) and not self.width:
            saw = f"saw layer {layers[-1]} leave its state unfinished in the last forward pass, which did not count"
        else:
            return
        reason = f"past_key_values {saw}: it must be made from the model's own config, and each layer must attend once"
        raise InvalidArgumentError("past_key_values", reason)

    def state(self, layer: int, call: Any) -> Any:
        """The stock layer that takes a model's call."""
        if layer not in self._state_counts:
            raise BoundsError("layer_idx", f"layer_idx is {layer}, but the config gives that layer no state")
        if self._ended is not None and layer == self._ended[0] and (layer, call) not in self._ended[1]:
            self._ended[1].add((layer, call))
            return self.contents.states[layer]
        forward = self._join(layer, call)
        if layer not in forward.states:
            forward.states[layer] = copy_of(self.contents.states[layer])
        self._end_if_whole(forward, layer)
        return forward.states[layer]

    def attending(self, layer: int, module: torch.nn.Module, query: torch.Tensor, mask: Any) -> Attending:
        """The pass in which `layer` is about to attend. Call `attended` when it has."""
        forward = self._join(layer, ATTEND)
        if forward.attending is None:
            _, columns, kv, _ = self.contents
            kv = kv if kv is not None and columns.width else self.empty_kv()
            recorded = columns.width + query.shape[2] - (self._recorded_from or 0) if self.is_recording else 0
            kv.rollback = max(self.options["rollback"], recorded)
            forward.is_foreign = getattr(getattr(module, "config", None), "num_hidden_layers", None) != self._depth
            kv.has_warned |= self._has_warned
            forward.attending = Attending(kv, columns, query, mask, max(self.prompt_length, self.announced))
        return forward.attending

    def attended(self, layer: int) -> None:
        if self._forward is not None:
            self._forward.attended.add(layer)
            self._end_if_whole(self._forward, layer)

    def next_sharing(self, source: int) -> int:
        attended = () if self._forward is None else self._forward.attended
        for index in self._attending:
            if source in attended and index not in attended and self.layers[index] == SharedLayer(source):
                return index
        reason = f"past_key_values has no further layer that shares the keys of layer {source}, which attend again"
        raise InvalidArgumentError("past_key_values", f"{reason}: the model needs the stock cache")

    def _end_if_whole(self, forward: Forward, layer: int) -> None:
        if len(forward.attended) < len(self._attending) or len(forward.states) < len(self._state_counts):
            return
        if forward.states and not forward.has_finished_states:
            return
        self._forward, attending = None, forward.attending
        if attending is None:
            self.contents = Contents(forward.states)
        else:
            self._has_warned |= attending.kv.has_warned
            try:
                attending.commit()
            finally:  # An interrupt may come just after the manager has committed.
                if attending.is_committed:
                    self.contents = Contents(forward.states, attending.columns, attending.kv, attending.dtype)
        self._ended = layer, forward.calls

    def record(self, states_to_keep: int) -> None:
        """From now on, all that was added since the last crop can be cropped."""
        if self.options["compression"] is not None:
            reason = "compression would let the drafts of assisted decoding decide which tokens are kept"
            raise InvalidArgumentError("compression", f"{reason}: use a quantised cache instead")
        for layer in self.settle().states.values():
            layer.activate_past_recording(recurrent_states_to_keep=states_to_keep)
        self._recorded_from, self.states_to_keep = self.width, states_to_keep

    def stop_recording(self) -> None:
        for layer in self.settle().states.values():
            layer.record_past = False
        self._recorded_from = None

    @property
    def is_recording(self) -> bool:
        """Transformers stops it by setting `record_past` in every layer, and those of states are its own."""
        switches = (layer.record_past for layer in self.contents.states.values())
        return self._recorded_from is not None and next(switches, True)

    def crop(self, count: int) -> None:
        states, columns, kv, _ = contents = self.settle()
        limits = {"the cache has no more": self.width, "those before them were compressed": self.width - columns.fixed}
        if states:
            limits["states go back only as far as activate_past_recording keeps"] = min(map(croppable, states.values()))
        if count > limits[why := min(limits, key=limits.__getitem__)]:
            reason = f"tokens_to_remove is {-count}, but only {limits[why]} can be removed: {why}"
            raise BoundsError("tokens_to_remove", reason)
        if self.is_recording:
            contents = contents._replace(states={index: copy_of(layer) for index, layer in states.items()})
            for layer in contents.states.values():
                layer.crop(-count)
        if kv is not None and count:
            contents = contents._replace(columns=columns.cropped(count))
            try:
                kv.truncate_all(dict(enumerate(contents.columns.lengths.tolist())))
            except BoundsError:
                reason = "a sliding layer has given back keys that would be needed again: raise the cache's rollback"
                raise BoundsError("tokens_to_remove", f"tokens_to_remove is {-count}, but {reason}") from None
        self.contents = contents
        if self.is_recording:
            self._recorded_from = self.width

    def select(self, rows: np.ndarray) -> None:
        contents = self.settle()
        states = {index: copy_of(layer, torch.from_numpy(rows.copy())) for index, layer in contents.states.items()}
        if contents.kv is not None:
            contents = contents._replace(columns=contents.columns.selected(rows))
            contents.kv.select(rows.tolist())  # type: ignore[union-attr]
        self.contents = contents._replace(states=states)

    def check_rows(self, given: int) -> None:
        check_rows(self.rows or given, given)

    def read(self, index: int) -> tuple[torch.Tensor, torch.Tensor] | tuple[None, None]:
        """Copies of a layer's keys and values, laid out as in the stock cache, with zeros for the padding."""
        layer, (_, columns, kv, dtype) = self.layers[index], self.contents
        if kv is None or not columns.width or not isinstance(layer, AttentionLayer):
            return None, None
        for row in range(self.rows):
            if len(set(counts := kv.held_by_head(row, index))) > 1:
                reason = f"past_key_values holds {counts} tokens in the heads of layer {index}, which make no tensor"
                raise InvalidArgumentError("past_key_values", f"{reason}: use its read({row}, {index}, head)")
        rows = [[as_tensor(each).to(dtype) for each in kv.read(row, index)] for row in range(self.rows)]
        if columns.fixed and layer.sliding_window is None:  # Which columns were kept differs from head to head.
            held = np.array([len(keys) for keys, _ in rows])
            real = np.arange(held.max())[::-1] < held[:, None]
        else:
            real = columns.last(min(columns.width, (layer.sliding_window or columns.width + 1) - 1))
        sides = []
        for side in zip(*rows, strict=True):
            dense = side[0].new_zeros((*real.shape, *side[0].shape[1:]))
            dense[torch.from_numpy(real.copy())] = torch.cat(
                [each[len(each) - count :] for each, count in zip(side, real.sum(axis=1), strict=True)]
            )
            sides.append(dense.transpose(1, 2))
        keys, values = sides
        return (values, keys[..., values.shape[3] :]) if layer.latent else (keys, values)

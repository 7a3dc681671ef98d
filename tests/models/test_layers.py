import copy
import pickle

import ml_dtypes
import numpy as np
import pytest

from numkv import AttentionLayer, BoundsError, DTypeError, InvalidArgumentError, ShapeError, SharedLayer, StateLayer
from numkv.models.layers import as_layers

STATE = StateLayer(conv=((6, 3), "float32"), recurrent=([2, 4, 4], ml_dtypes.bfloat16))
FULL = AttentionLayer(2, 8)
LAYERS = [
    STATE,
    FULL,
    AttentionLayer(1, 24, value_dim=16, latent=True, dtype=np.float16),
    AttentionLayer(np.int32(2), 8, sliding_window=4, dtype=["int8", "int4"], state=STATE),
    SharedLayer(1),
]


@pytest.mark.parametrize("layer", LAYERS, ids=repr)
def test_layers_are_immutable_values(layer):
    for same in pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer), eval(repr(layer)):
        assert (same, hash(same)) == (layer, hash(layer))
    assert LAYERS.count(layer) == 1
    with pytest.raises(AttributeError):
        setattr(layer, next(iter(vars(layer))), 1)


def test_attributes_are_the_arguments():
    defaults = {"value_dim": None, "latent": False, "sliding_window": None, "dtype": None, "state": None}
    assert vars(FULL) == {"num_kv_heads": 2, "head_dim": 8, **defaults}
    assert STATE.arrays == {"conv": ((6, 3), "float32"), "recurrent": ((2, 4, 4), "bfloat16")}
    assert STATE.nbytes == 6 * 3 * 4 + 32 * 2
    assert StateLayer(self=((), int)).arrays == {"self": ((), int)}
    with pytest.raises(TypeError):
        STATE.arrays["conv"] = None


@pytest.mark.parametrize(
    ("make", "error", "arg"),
    [
        (lambda: AttentionLayer(0, 8), BoundsError, "num_kv_heads"),
        (lambda: AttentionLayer(2, 8.0), DTypeError, "head_dim"),
        (lambda: AttentionLayer(2, 8, value_dim=0), BoundsError, "value_dim"),
        (lambda: AttentionLayer(1, 8, value_dim=9, latent=True), ShapeError, "value_dim"),
        (lambda: AttentionLayer(1, 8, latent="yes"), DTypeError, "latent"),
        (lambda: AttentionLayer(2, 8, sliding_window=0), BoundsError, "sliding_window"),
        (lambda: AttentionLayer(2, 8, dtype="float64"), DTypeError, "dtype"),
        (lambda: AttentionLayer(1, 8, latent=True, dtype=("int8", "int4")), DTypeError, "dtype"),
        (lambda: AttentionLayer(2, 8, state={"conv": ((1,), "float32")}), DTypeError, "state"),
        (lambda: SharedLayer(-1), BoundsError, "source"),
        (lambda: SharedLayer(True), DTypeError, "source"),
        (lambda: StateLayer(), InvalidArgumentError, "arrays"),
        (lambda: StateLayer(conv=6), DTypeError, "conv"),
        (lambda: StateLayer(conv=((6,), "float32", 0)), DTypeError, "conv"),
        (lambda: StateLayer(conv=((2**62,), "float16")), BoundsError, "conv"),
        (lambda: StateLayer(conv=(6, 3)), DTypeError, "conv"),
        (lambda: StateLayer(conv=((6, 0), "float32")), BoundsError, "conv"),
        (lambda: StateLayer(conv=((2**40, 2**40), "float32")), BoundsError, "conv"),
        (lambda: StateLayer(conv=((6,), None)), DTypeError, "conv"),
        (lambda: StateLayer(conv=((6,), "floaty")), DTypeError, "conv"),
        (lambda: StateLayer(conv=((6,), "U3")), DTypeError, "conv"),
        (lambda: StateLayer(conv=((6,), np.dtype("f4").newbyteorder())), DTypeError, "conv"),
        (lambda: as_layers(FULL), DTypeError, "layers"),
        (lambda: as_layers([FULL, (2, 8)]), DTypeError, "layers"),
        (lambda: as_layers([]), InvalidArgumentError, "layers"),
        (lambda: as_layers([None]), InvalidArgumentError, "layers"),
        (lambda: as_layers([FULL, SharedLayer(1)]), BoundsError, "layers"),
        (lambda: as_layers([SharedLayer(1), FULL]), BoundsError, "layers"),
        (lambda: as_layers([STATE, SharedLayer(0)]), InvalidArgumentError, "layers"),
        (lambda: as_layers([FULL, SharedLayer(0), SharedLayer(1)]), InvalidArgumentError, "layers"),
    ],
)
def test_bad_layers_are_refused(make, error, arg):
    with pytest.raises(error) as caught:
        make()
    assert (type(caught.value), caught.value.arg) == (error, arg)

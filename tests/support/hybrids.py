"""A stand-in for a model with layers of any kinds. Its keys, values and states tell which tokens they came from."""

import numpy as np

import numkv
from numkv import AttentionLayer, SharedLayer, StateLayer
from numkv.dispatch import backends
from numkv.models.layers import state_of
from numkv.sequences.storage.rows import copy_whole
from support.sequences import BLOCK, DIM, marks, on_host, rows, states_of

WINDOW = 5
RECURRENT = StateLayer(conv=((3, 50), "float32"), count=((), "int64"))
WINDOWED = [
    AttentionLayer(2, DIM, sliding_window=WINDOW),
    AttentionLayer(1, DIM, value_dim=8, latent=True),
    None,
    AttentionLayer(2, DIM, dtype="int8"),
    SharedLayer(0),
    AttentionLayer(3, DIM, sliding_window=WINDOW),
    SharedLayer(3),
]
HYBRID = [*WINDOWED, RECURRENT, AttentionLayer(1, DIM, dtype="int8", state=StateLayer(ssm=((7,), "float16")))]


def make_cache(layers=HYBRID, max_bytes=2**17, **options):
    options = {"block_size": BLOCK, "dtype": "float32", "rollback": 0} | options
    return numkv.KVCache.from_layers(layers, max_bytes=max_bytes, **options)


def source_of(layers, index):
    """The layer whose keys this one attends to, if any."""
    layer = layers[index]
    return layer.source if isinstance(layer, SharedLayer) else index if isinstance(layer, AttentionLayer) else None


def inputs(layers, marked, index):
    """The query, and the key and value if the layer stores them. `marked` is `[T]`, or `[T, G]` for those two."""
    layer = layers[source_of(layers, index)]
    query = rows(marked if np.ndim(marked) < 2 else [], index, "q", 2 * layer.num_kv_heads, layer.head_dim)
    if layer is not layers[index] and isinstance(layers[index], SharedLayer):
        return query, None, None
    key = rows(marked, index, "k", layer.num_kv_heads, layer.head_dim)
    value = rows(marked, index, "v", layer.num_kv_heads, layer.value_dim or layer.head_dim)
    return query, key, None if layer.latent else value


def state_after(layers, mark, index):
    """A layer's arrays after the token with this mark; zeros for None."""
    return {
        name: np.array((np.arange(np.prod(shape, dtype=int)) + index + (mark or 0)) % 1009 * (mark is not None), dtype)
        .reshape(shape)
        for name, (shape, dtype) in state_of(layers[index]).arrays.items()
    }  # fmt: skip


def fill(target, values):
    target = target.reshape(-1).view(np.uint8)
    copy_whole(backends[target.device].from_host(values.reshape(-1).view(np.uint8)), target)


def run_layer(kv, step, index, marked, last, layers=None, **options):
    """`marked` has each sequence's new marks, and `last` the one before them. Returns the attention's output."""
    layers, output = layers or kv.layers, None
    if source_of(layers, index) is not None:
        arrays = inputs(layers, [mark for each in marked.values() for mark in each], index)
        put = backends[options.pop("device", kv.device)].from_host
        output = step.attend(index, *(None if x is None else put(np.ascontiguousarray(x)) for x in arrays), **options)
    for seq in marked if state_of(layers[index]) else ():
        before, after = step.state(index, seq)
        for name, expected in state_after(layers, last[seq], index).items():
            actual = on_host(before[name])
            assert (actual.shape, actual.dtype, actual.tobytes()) == (
                expected.shape,
                expected.dtype,
                expected.tobytes(),
            )
        for name, values in state_after(layers, marked[seq][-1], index).items():
            fill(after[name], values)
    return output


def advance(kv, histories, layers=None, **options):
    """Step each sequence up to the end of its list of all its tokens. Returns each layer's output."""
    every = {seq: [None, *marks(tokens)][kv.length(seq) :] for seq, tokens in histories.items()}
    marked, last = {seq: each[1:] for seq, each in every.items()}, {seq: each[0] for seq, each in every.items()}
    with kv.step({seq: tokens[kv.length(seq) :] for seq, tokens in histories.items()}) as step:
        return [run_layer(kv, step, index, marked, last, layers, **options) for index in range(kv.num_layers)]


def prefill(kv, seq, prompt, most=1000):
    """Returns the hit, and the length after each chunk."""
    ends = [kv.add(seq, prompt)]
    while chunk := kv.next_chunk(seq, most):
        advance(kv, {seq: prompt[: kv.length(seq) + len(chunk)]})
        ends.append(kv.length(seq))
    return ends


def stored(layers, marked, index, dtype="float32"):
    """What `read` must give for these marks: their rows, after one trip through the layer's format."""
    layer, (_, key, value) = layers[index], inputs(layers, marked, index)
    options = {"dtype": layer.dtype or dtype, "value_dim": layer.value_dim, "latent": layer.latent}
    cache = numkv.PagedCache.allocate(len(key), 1, layer.num_kv_heads, layer.head_dim, **options)
    numkv.write_kv(key, value, cache, np.arange(len(key)))
    return numkv.read_kv(cache, np.arange(len(key)))


def expected_attention(layers, marked, count, index):
    """For the last `count` of a whole sequence's marks."""
    source = source_of(layers, index)
    cache = numkv.PagedCache(*(np.array(array, np.float32)[None] for array in stored(layers, marked, source)))
    batch = numkv.Batch([[0]], [len(marked)], [count], block_size=len(marked))
    query = inputs(layers, marked[-count:], index)[0]
    return numkv.reference.paged_attention(query, cache, batch, sliding_window=layers[source].sliding_window)


def assert_holds(kv, seq, marked, layers=None, kept=None):
    """`marked` are the marks of all the tokens seen. `kept` has, by compacted layer, the marks `[n, G]` it holds."""
    layers = layers or kv.layers
    assert kv.length(seq) == len(marked)
    for index in (index for index, layer in enumerate(layers) if isinstance(layer, AttentionLayer)):
        held = (kept or {}).get(index, marked[len(marked) - kv.held(seq, index) :])
        for actual, wanted in zip(map(on_host, kv.read(seq, index)), stored(layers, held, index), strict=True):
            assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
            assert (actual == wanted).all() if kv.device == "cpu" else np.allclose(actual, wanted, rtol=1e-6, atol=0)
    if marked and any(map(state_of, layers)):
        states = [state_after(layers, marked[-1], index) for index, layer in enumerate(layers) if state_of(layer)]
        expected = [array.tobytes() for state in states for array in state.values()]
        assert states_of(kv, kv._manager.records[seq])[: len(expected)] == expected


def hit_of(kv, prompt):
    hit = kv.add("probe", prompt)
    assert_holds(kv, "probe", marks(prompt)[:hit])
    kv.free("probe")
    return hit


class Evens:
    """A policy that keeps every other older token, starting elsewhere in each layer and head."""

    window = 2

    def indices(self, layer, heads, length):
        older = length - self.window
        return [[*range((layer + head) % 2, older - older % 2, 2), *range(older, length)] for head in range(heads)]

    def select(self, query, key, context):
        return self.indices(context.layer, key.shape[1], len(key))

    def kept(self, layers, marked):
        full = [at for at, each in enumerate(layers) if isinstance(each, AttentionLayer) and not each.sliding_window]
        return {at: np.array(marked)[np.array(self.indices(at, layers[at].num_kv_heads, len(marked))).T] for at in full}

"""What the caches of sequences, their policies, files and planner refuse, at the edge of each limit."""

import signal
import types

import numpy as np
import pytest
from support.saved_files import TOKENS, assert_refused, contents, safetensors, save_tokens, write_with_checksum
from support.sequences import DIM, HEADS, KV_HEADS, Halves, advance, attend, inputs, make_cache, marks, start

import numkv
from numkv import BoundsError, DTypeError, InvalidArgumentError, OverlapError, ShapeError, SnapKV
from numkv.models import config as model_config
from numkv.sequences.saving import file_format, files, tensor_file


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def compress(query, policy=None):
    tokens = ones(2, 2, 4, 8)
    return numkv.DynamicCache(compression=policy or Halves()).update(tokens, tokens, 0, query)


def choosing(selection):
    return compress(None, types.SimpleNamespace(window=0, select=lambda *_: selection))


def append_own(side):
    cache, tokens = numkv.DynamicCache(), ones(1, 1, 1, 8)
    cache.update(tokens, cache.update(tokens, tokens, 0)[side], 0)


def select(query=(4, 2, 8), key=(4, 2, 8), dtypes=("float32", "float32"), **options):
    arrays = ones(*query, dtype=dtypes[0]), ones(*key, dtype=dtypes[1])
    return SnapKV(2, window=1).select(*arrays, types.SimpleNamespace(options=options))


def truncate(length):
    kv = make_cache()
    kv.add("a", TOKENS)
    kv.truncate("a", length)


def in_step(use, **options):
    kv = make_cache(**options)
    kv.add("a", TOKENS)
    with kv.step({"a": TOKENS}) as step:
        use(lambda layer=0, **options: attend(kv, step, layer, marks(TOKENS), **options), kv, step)


def unfinished_prompt(heads, kv=None):
    """A cache whose policy keeps queries of these `heads` in each layer, for one token more."""
    if kv is None:
        kv = make_cache(compression=Halves(window=4))
        kv.add("a", TOKENS[:4])
    with kv.step({"a": [kv.length("a")]}) as step:
        for layer, count in enumerate(heads):
            step.attend(layer, ones(1, count, DIM), *ones(2, 1, KV_HEADS, DIM))
    return kv


def plan(**settings):
    config = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 8}
    return numkv.plan_cache(config | settings, "1MiB", tokens=4)


REFUSALS = [
    (BoundsError, "layer is -1", lambda: numkv.DynamicCache().held(-1)),
    (ShapeError, "at least one head", lambda: numkv.DynamicCache().update(*ones(2, 1, 0, 1, 8), 0)),
    (OverlapError, "the cache's keys", lambda: append_own(0)),
    (OverlapError, "the cache's values", lambda: append_own(1)),
    (DTypeError, "length", lambda: numkv.DynamicCache().truncate(0.0)),
    (DTypeError, "key has dtype", lambda: numkv.DynamicCache().update(*ones(2, 1, 1, 1, 8, dtype="int32"), 0)),
    (BoundsError, "must be from 0", lambda: truncate(-1)),
    (DTypeError, "query has dtype", lambda: select((1, 2, 8), (1, 2, 8), ("int32", "float32"))),
    (DTypeError, "key has dtype", lambda: select((1, 2, 8), (1, 2, 8), ("float32", "int32"))),
    (ShapeError, "a multiple of key's", lambda: select((4, 3, 8))),
    (ShapeError, "a multiple of key's", lambda: select((4, 2, 7))),
    (ShapeError, r"must have \(4,\)", lambda: select((4, 4, 8), sinks=[0.0])),
    (ShapeError, "4 axes", lambda: compress(ones(2, 4, 8))),
    (DTypeError, "query has dtype", lambda: compress(ones(2, 2, 4, 8, dtype="int32"))),
    *(
        (ShapeError, "a multiple of 2", lambda shape=shape: compress(ones(*shape)))
        for shape in [(1, 2, 4, 8), (3, 2, 4, 8), (2, 3, 4, 8), (2, 2, 4, 7), (2, 2, 4, 9), (2, 2, 1, 8)]
    ),
    *((ShapeError, "tokens kept", lambda n=n: choosing(np.zeros(n, int))) for n in (2, (2, 1, 1), (3, 1))),
    (DTypeError, "an object with `window`", lambda: compress(None, types.SimpleNamespace(select=len))),
    (InvalidArgumentError, "pooling", lambda: SnapKV(pooling=np.array(["max"]))),
    (ShapeError, "3 axes", lambda: SnapKV().select(ones(4, 8), ones(4, 1, 8))),
    (ShapeError, "at least one head", lambda: SnapKV().select(ones(4, 1, 0), ones(4, 1, 0))),
    (ShapeError, "a multiple of", lambda: SnapKV().select(ones(4, 0, 8), ones(4, 1, 8))),
    (ShapeError, "a multiple of", lambda: SnapKV().select(ones(4, 1, 9), ones(4, 1, 8))),
    (BoundsError, "num_layers is 0", lambda: numkv.KVCache(0, 1, 8, num_blocks=1)),
    (BoundsError, "fit in 64 bits", lambda: make_cache().add("a", [-(2**63) - 1])),
    (DTypeError, "layer", lambda: in_step(lambda _, kv, step: kv.read("a", 1.0))),
    (DTypeError, "sliding_window", lambda: in_step(lambda run, *_: run(sliding_window="2"), sliding_window=4)),
    (InvalidArgumentError, "not been entered", lambda: make_cache().step({}).last_token_indices),
    (ShapeError, "began with 4", lambda: unfinished_prompt([2, 2], unfinished_prompt([4, 4]))),
    (ShapeError, "began with 2", lambda: unfinished_prompt([4, 4], unfinished_prompt([2, 2]))),
    (InvalidArgumentError, "whole number", lambda: plan(hidden_size="8")),
    (InvalidArgumentError, "whole number", lambda: plan(head_dim=2**20 + 1)),
    (InvalidArgumentError, "layer_types", lambda: plan(layer_types=5)),
]


@pytest.mark.parametrize(("error", "message", "call"), REFUSALS)
def test_a_call_just_past_a_limit_is_refused(error, message, call):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(("dtype", "scale"), [("int32", None), ("float32", "text")])
def test_a_policy_is_not_shown_a_call_that_is_refused(dtype, scale):
    policy, query = Halves(), ones(len(TOKENS), HEADS, DIM, dtype=dtype)
    with pytest.raises(DTypeError):
        in_step(lambda _, kv, step: step.attend(0, query, *inputs(kv, TOKENS, 0)[1:], scale=scale), compression=policy)
    assert not policy.calls


def test_a_config_file_that_is_too_large_or_no_json_is_refused(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("[1, 2")
    with pytest.raises(InvalidArgumentError, match="is not JSON"):
        numkv.plan_cache(tmp_path, "1MiB")
    monkeypatch.setattr(model_config, "_MOST_BYTES", 4)
    with pytest.raises(InvalidArgumentError, match="too large"):
        numkv.plan_cache(tmp_path, "1MiB")


def test_keeping_needs_every_block_that_it_moves_to():
    kv = make_cache(3)
    start(kv, "a", TOKENS[:12])
    kv.fork("a", "b")
    kv.truncate("b", 8)
    with pytest.raises(numkv.OutOfBlocksError) as caught:
        kv.keep("a", np.tile(np.arange(1, 6), (2, KV_HEADS, 1)))
    assert (caught.value.needed, caught.value.available, kv.held("a")) == (1, 0, 12)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.safetensors"


@pytest.mark.parametrize(
    ("limit", "size", "message"), [("_MOST_TOKENS", 4, "may have"), ("_MOST_QUERY_FLOATS", 2 * 2 * DIM, "its queries")]
)
def test_the_limits_of_a_file_are_exact_and_the_same_for_saving_and_loading(path, monkeypatch, limit, size, message):
    kv = unfinished_prompt([2, 2])
    monkeypatch.setattr(file_format, limit, size)
    kv.save("a", path)
    kv.load("b", path)
    monkeypatch.setattr(file_format, limit, size - 1)
    with pytest.raises(BoundsError, match="too long"):
        kv.save("a", path)
    assert_refused(kv, path, message)


def test_a_header_one_byte_too_long_is_refused(path):
    path.write_bytes((tensor_file._MOST_HEADER_BYTES + 1).to_bytes(8, "little"))
    assert_refused(make_cache(), path, "header of at most")


def test_a_prompt_whose_layers_differ_in_query_heads_is_not_saved(path):
    with pytest.raises(ShapeError, match="differ in query heads"):
        unfinished_prompt([2, 4]).save("a", path)
    assert not path.exists()


def test_a_failure_within_safetensors_is_an_os_error(path, monkeypatch):
    def fail(*args):
        raise safetensors.SafetensorError("no space left")

    monkeypatch.setattr(safetensors.numpy, "save_file", fail)
    with pytest.raises(OSError, match="no space left"):
        save_tokens(path)


@pytest.mark.parametrize(
    "counts",
    [{"held": 12}, {"unmasked": 12}, {"prompt_end": 1}, {"prompt_end": 11}, {"compacted_at": 1, "held": 9}],
    ids=str,
)
def test_counts_that_contradict_each_other_by_one_are_refused(path, counts):
    kv = save_tokens(path)
    metadata, tensors = contents(path)
    write_with_checksum(path, metadata | {name: str(count) for name, count in counts.items()}, tensors)
    assert_refused(kv, path, "contradict each other")


@pytest.mark.parametrize(
    ("shape", "message"),
    [((2, 1, 3, DIM), "its queries"), ((2, 1, 0, DIM), "its queries"), ((2, 0, 2, DIM), "lacks the last 1")],
)
def test_saved_queries_that_do_not_fit_are_refused(path, shape, message):
    kv = unfinished_prompt([2, 2])
    kv.save("a", path)
    metadata, tensors = contents(path)
    write_with_checksum(path, metadata, tensors | {"queries": ones(*shape)})
    assert_refused(kv, path, message)


def test_an_id_that_is_taken_while_its_file_is_read_is_refused(path, monkeypatch):
    kv, read = save_tokens(path), files.read
    monkeypatch.setattr(files, "read", lambda *args: (kv.add("b", [99]), read(*args))[1])
    with pytest.raises(InvalidArgumentError, match="already has"):
        kv.load("b", path)
    advance(kv, {"b": [99]})
    assert kv.length("b") == 1


@pytest.mark.parametrize("how", ["abandoned", "interrupted while it ends"])
def test_a_step_that_did_not_end_in_order_is_closed(monkeypatch, how):
    kv = make_cache()
    kv.add("a", TOKENS)
    step = kv.step({"a": TOKENS})
    leave = step.__exit__
    step.__enter__()
    if how == "abandoned":
        del leave
        assert kv.free_blocks == kv.num_blocks
    else:
        monkeypatch.setattr(kv._manager, "atomically", lambda *_: signal.default_int_handler(signal.SIGINT, None))
        with pytest.raises(KeyboardInterrupt):
            leave(ValueError)
    with pytest.raises(InvalidArgumentError, match="step is closed"):
        attend(kv, step, 0, marks(TOKENS))


def test_a_step_that_was_left_cannot_be_entered():
    step = make_cache().step({})
    step.__exit__(ValueError)
    with pytest.raises(InvalidArgumentError, match="entered before"):
        step.__enter__()

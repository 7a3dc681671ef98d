"""How kernels are declared, given their arguments, compiled and cached."""

import collections
import dis
import functools
import itertools
import struct
from typing import NamedTuple

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError
from support.ptx import assemble, float64_arithmetic, interpreted_gpu, launch

from numkv.cuda.compiler import jit, ptx, toolkit
from numkv.cuda.compiler.jit import kernel
from numkv.cuda.compiler.loops import loop, unroll
from numkv.cuda.compiler.scalars import Address, Float32, Int32, Int64, f32, u32
from numkv.cuda.compiler.tiles import tile

pytestmark = pytest.mark.cuda


@pytest.fixture
def gpu():
    with interpreted_gpu() as installed:
        yield installed


class Strides(NamedTuple):
    row: Int32
    block: Int64


class View(NamedTuple):
    flag: Int32
    address: Address
    strides: Strides
    scale: Float32


@kernel(threads=32)
def unpack_view(view: View, last: Int32):
    ptx.store64(view.address, (u32(view.flag), u32(view.strides.row)))
    ptx.store64(view.address + 8, (u32(view.strides.block >> 32), u32(ptx.round_to_i32(view.scale * f32(last)))))


def test_nested_named_tuples_arrive_field_by_field(gpu):
    out = gpu.to_device(np.zeros(4, np.int32))
    launch(unpack_view, 1, 0, 0, View(True, out.address, Strides(np.int64(-2), 2**40), 1.5), 6)
    assert gpu.to_host(out, np.int32).tolist() == [1, -2, 2**8, 9]


VIEW = View(1, 2, Strides(3, 4), 5.0)


def test_arguments_are_found_by_name_in_any_order():
    swapped = VIEW._replace(strides=collections.namedtuple("Swapped", "block row")(4, 3))
    packed = unpack_view.parameters.pack({"last": 6, "view": swapped})
    assert packed.tobytes() == struct.pack("iqiqfi", 1, 2, 3, 4, 5.0, 6)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"view": VIEW}, TypeError, "takes view, last"),
        ({"view": VIEW, "last": 0, "lats": 0}, TypeError, "lats"),
        ({"view": tuple(VIEW), "last": 0}, AttributeError, "flag"),
        ({"view": VIEW._replace(strides=VIEW), "last": 0}, AttributeError, "row"),
        ({"view": VIEW, "last": 2**31}, struct.error, None),
        ({"view": VIEW, "last": 0.5}, struct.error, None),
    ],
)
def test_arguments_that_do_not_fit_the_annotations_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        unpack_view.parameters.pack(arguments)


def test_declarations_are_checked():
    def untyped(count: int):
        pass

    with pytest.raises(TypeError, match="count must be annotated"):
        kernel(threads=32)(untyped)
    with pytest.raises(ValueError, match="whole warps"):
        kernel(threads=48)(untyped)


def test_floats_are_not_silently_converted_to_words():
    @kernel(threads=32)
    def confused(out: Address):
        ptx.store32(out, f32(1.5))

    with pytest.raises(TypingError, match=r"st\.global\.u32"):
        confused.ptx((8, 0))


def test_a_python_float_is_found_as_float64_arithmetic():
    @kernel(threads=32)
    def widened(out: Address):
        ptx.store_f32(out, ptx.load_f32(out) * 0.3)

    assert "mul.f64" in float64_arithmetic(widened.ptx((8, 0)))


def storing(value, name="store", module="numkv.sample"):
    def store(out: Address):
        ptx.store32(out, value)

    store.__module__ = module
    return kernel(threads=32, name=name)(store)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(jit, "_disk", functools.cache(jit._disk.__wrapped__))
    return tmp_path / "numkv"


def test_the_disk_cache_tells_names_targets_and_compilers_apart(folder, monkeypatch):
    first = storing(1234)
    first.prepare([(8, 0), (9, 0)])
    assert first.folder((8, 0)) == folder
    assert ("sm_80" in first.ptx((8, 0)), "sm_90" in first.ptx((9, 0))) == (True, True)
    assert "4321" in storing(4321, "other").ptx((8, 0))
    with monkeypatch.context() as patch:
        patch.setattr(toolkit, "lower_kernel", None)
        assert [storing(1234).ptx(each) for each in ((8, 0), (9, 0))] == [first.ptx((8, 0)), first.ptx((9, 0))]
    jit._disk.cache_clear()
    monkeypatch.setattr(toolkit, "describe_compiler", lambda: "another release")
    assert "4321" in storing(4321).ptx((8, 0))


def test_a_kernel_from_outside_the_package_is_not_kept_on_disk(folder):
    assert "1234" in storing(1234, module=__name__).ptx((8, 0))
    assert not folder.exists()


def test_kernels_compile_where_the_cache_cannot_be_written(folder):
    folder.touch()
    unsaved = storing(1)
    assert ".entry store" in unsaved.ptx((8, 0))
    assert unsaved.folder((8, 0)) is None


@pytest.mark.parametrize(("count", "in_registers"), [(unroll, True), (loop, False)])
def test_only_unrolled_loops_keep_a_tile_in_registers(gpu, count, in_registers):
    @kernel(threads=32)
    def running_sums(data: Address):
        sums = tile(128, f32(0))
        for i in count(128):
            for j in count(16):
                sums[i] += ptx.load_f32(data + ((i + j) * 32 + ptx.lane_index()) * 4)
        for i in count(128):
            ptx.store_f32(data + (i * 32 + ptx.lane_index()) * 4, sums[i])

    data = gpu.to_device(np.ones((143, 32), np.float32))
    launch(running_sums, 1, 0, 0, data.address)
    assert (gpu.to_host(data, np.float32)[: 128 * 32] == 16).all()
    assert (assemble(running_sums.ptx((8, 0))).stack_bytes == 0) == in_registers


@pytest.mark.parametrize(("count", "loads"), [(unroll, 128 * 12), (loop, 12)])
def test_a_loop_keeps_its_hint_when_its_jumps_are_too_long_for_a_byte(count, loads):
    @kernel(threads=32)
    def long_body(data: Address):
        for i in count(128):
            a = ptx.load32(data + i * 48) ^ ptx.load32(data + i * 48 + 4) ^ ptx.load32(data + i * 48 + 8)
            b = ptx.load32(data + i * 48 + 12) ^ ptx.load32(data + i * 48 + 16) ^ ptx.load32(data + i * 48 + 20)
            c = ptx.load32(data + i * 48 + 24) ^ ptx.load32(data + i * 48 + 28) ^ ptx.load32(data + i * 48 + 32)
            d = ptx.load32(data + i * 48 + 36) ^ ptx.load32(data + i * 48 + 40) ^ ptx.load32(data + i * 48 + 44)
            ptx.store32(data + i * 4, a + b + c + d)

    assert ("EXTENDED_ARG", "FOR_ITER") in itertools.pairwise(
        instruction.opname for instruction in dis.get_instructions(long_body.function)
    )
    assert long_body.ptx((8, 0)).count("ld.global") == loads

"""How kernels are declared, given their arguments, compiled and cached."""

import dis
import itertools
import struct
from typing import NamedTuple

import numpy as np
import pytest
from numba.core.errors import TypingError
from support.ptx import assemble, float64_arithmetic, interpreted_gpu, launch

from numkv.cuda.compiler import jit, ptx
from numkv.cuda.compiler.jit import Address, Float32, Int32, Int64, device, f32, kernel, loop, tile, unroll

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
    ptx.store_i64(view.address, view.flag)
    ptx.store_i64(view.address + 8, view.strides.row)
    ptx.store_i64(view.address + 16, view.strides.block)
    ptx.store_i64(view.address + 24, ptx.round_to_i32(view.scale * f32(last)))


def test_nested_named_tuples_arrive_field_by_field(gpu):
    out = gpu.to_device(np.zeros(4, np.int64))
    launch(unpack_view, 1, 0, 0, View(True, out.address, Strides(np.int64(-2), 2**40), 1.5), 6)
    assert gpu.to_host(out, np.int64).tolist() == [1, -2, 2**40, 9]


def test_an_integer_too_wide_for_its_annotation_is_refused():
    with pytest.raises(struct.error):
        unpack_view.pack((View(0, 0, Strides(2**31, 0), 0.0), 0))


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


def storing(value):
    @device
    def constant():
        return value

    @kernel(threads=32)
    def store(out: Address):
        ptx.store32(out, constant())

    return store


def test_the_disk_cache_tells_variants_apart_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    first = storing(1234).ptx((8, 0))
    (entry,) = tmp_path.rglob("*.ptx")
    assert "4321" in storing(4321).ptx((8, 0))
    assert "sm_90" in storing(1234).ptx((9, 0))
    with monkeypatch.context() as patch:
        patch.setattr(jit, "compile_ptx", None)
        assert storing(1234).ptx((8, 0)) == first
    entry.write_text(entry.read_text()[:-20])
    assert storing(1234).ptx((8, 0)) == first


def test_the_disk_cache_notices_reordered_fields():
    def storing_first(fields):
        pair_type = NamedTuple("pair_type", [(field, Int32) for field in fields])

        @kernel(threads=32)
        def store(out: Address, pair: pair_type):
            ptx.store32(out, pair.first)

        return store.ptx((8, 0))

    assert storing_first(["first", "second"]) != storing_first(["second", "first"])


def test_kernels_compile_where_the_cache_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "file"))
    assert ".entry store" in storing(1).ptx((8, 0))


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

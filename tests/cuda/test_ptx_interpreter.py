"""The PTX interpreter: what instructions compute, the bugs that it must catch, and what it records."""

import functools
import inspect
import struct

import numpy as np
import pytest
from support.ptx import Event, Fault, InterpretedGPU, Launch, assemble, interpreted_gpu
from support.ptx import launch as launch_kernel
from support.ptx.gpu import REPLACED
from support.ptx.scheduler import Program

from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.jit import device, kernel
from numkv.cuda.compiler.loops import loop
from numkv.cuda.compiler.scalars import Address, Int32
from numkv.cuda.runtime import driver
from numkv.cuda.runtime.allocations import Allocation

pytestmark = pytest.mark.cuda

THREADS = 64
NAN, INFINITY = "0f7FC00000", "0f7F800000"


@pytest.fixture
def gpu():
    with interpreted_gpu(devices=2) as installed:
        yield installed


def bits(value):
    return struct.unpack("I", struct.pack("f", value))[0]


def literal(value):
    return f"0f{bits(value):08X}"


def module(body):
    """A kernel that leaves %r0 in its output. Its one parameter is a struct of two int32s and the output's address."""
    return f""".version 8.0\n.target sm_80\n.address_size 64
    .visible .entry sample(.param .align 8 .b8 arguments[16]) {{
        .reg .pred %p<3>; .reg .b16 %h<3>; .reg .b32 %r<3>; .reg .b64 %d<3>;
        {body};
        ld.param.u64 %d2, [arguments+8];
        st.global.u32 [%d2], %r0;
    }}"""


def evaluate(gpu, body):
    out = gpu.to_device(np.zeros(1, np.uint32))
    parameters = struct.pack("iiq", 11, 22, out.address)
    Program(module(body)).run(gpu.memory, parameters, 32, Launch("sample", 0, (1, 1, 1), 0))
    return gpu.to_host(out, np.uint32)[0]


def holds(comparison):
    return f"setp.{comparison}; selp.u32 %r0, 1, 0, %p0"


INSTRUCTIONS = [
    ("ld.param.v2.u32 {%r1, %r2}, [arguments]; sub.s32 %r0, %r1, %r2", -11),
    ("div.s32 %r0, -7, 2", -3),
    ("rem.s32 %r0, -7, 2", -1),
    ("div.u32 %r0, -7, 2", 0x7FFFFFFC),
    ("mul.hi.s32 %r0, -2, 0x40000001", -1),
    ("mul.hi.u32 %r0, -2, 4", 3),
    ("mul.hi.s64 %d0, -3, 0x6000000000000000; cvt.u32.u64 %r0, %d0", -2),
    ("mul.hi.u64 %d0, -1, -1; cvt.u32.u64 %r0, %d0", -2),
    ("mad.wide.s32 %d0, -65536, 196608, 1; mov.b64 {%r1, %r0}, %d0", -3),
    ("mad.lo.s32 %r0, 65536, 65537, 5", 65541),
    ("min.u32 %r0, -1, 3", 3),
    ("min.s32 %r0, -1, 3", -1),
    ("mov.u32 %r1, 40; shr.s32 %r0, -8, %r1", -1),
    ("shl.b32 %r0, 1, 32", 0),
    ("bfe.s32 %r0, 0xA50, 4, 8", -91),
    ("bfe.u32 %r0, 0xA50, 4, 8", 0xA5),
    ("bfe.s32 %r0, -1, 4, 0", 0),
    ("bfi.b32 %r0, 0x1AB, -1, 8, 8", 0xFFFFABFF),
    ("prmt.b32 %r0, 0x33221180, 0x77665544, 0x8714", 0xFF771144),
    ("lop3.b32 %r0, 0xF0, 0xCC, 0xAA, 0x6A", 0x6A),
    ("shf.l.wrap.b32 %r0, 0xAB000000, 0x12, 40", 0x12AB),
    ("shf.r.clamp.b32 %r0, 1, 2, 40", 2),
    ("clz.b32 %r0, 0x1F00", 19),
    ("popc.b64 %r0, -2", 63),
    ("mov.b16 %h0, 1; mov.b16 %h1, -1; mov.b32 %r0, {%h0, %h1}", 0xFFFF0001),
    ("mov.b32 %r1, 0x180; cvt.s32.s8 %r0, %r1", -128),
    ("cvt.sat.u8.s32 %r0, 300", 255),
    *(
        (f"cvt.{mode}.s32.f32 %r0, {literal(-2.5)}", expected)
        for mode, expected in {"rni": -2, "rzi": -2, "rmi": -3, "rpi": -2}.items()
    ),
    (f"cvt.rni.sat.s8.f32 %r0, {literal(-300)}", -128),
    (f"cvt.rzi.s32.f32 %r0, {INFINITY}", 2**31 - 1),
    (f"cvt.rzi.u32.f32 %r0, {NAN}", 0),
    *(
        (f"cvt.{mode}.f32.s32 %r0, {-(2**24) - 3}", bits(-(2**24) - excess))
        for mode, excess in {"rn": 4, "rz": 2, "rm": 4, "rp": 2}.items()
    ),
    (f"cvt.rmi.f32.f32 %r0, {literal(-0.5)}", bits(-1)),
    (f"cvt.sat.f32.f32 %r0, {literal(1.5)}", bits(1)),
    (f"cvt.rz.f16.f32 %h0, {literal(1e6)}; cvt.f32.f16 %r0, %h0", bits(65504)),
    (f"cvt.rz.bf16.f32 %h0, {literal(259)}; cvt.u32.u16 %r0, %h0", bits(258) >> 16),
    (f"ex2.approx.ftz.f32 %r0, {literal(-130)}", 0),
    (f"max.f32 %r0, {NAN}, {literal(2)}", bits(2)),
    (f"copysign.f32 %r0, {literal(-1)}, {literal(2)}", bits(-2)),
    (holds("hi.u32 %p0, -1, 1"), 1),
    (holds("gt.s32 %p0, -1, 1"), 0),
    ("mov.pred %p1, 0; " + holds("eq.and.s32 %p0, 1, 1, %p1"), 0),
    *((holds(f"{name}.f32 %p0, {NAN}, {INFINITY}"), 0) for name in ("eq", "ne", "lt", "le", "gt", "ge", "num")),
    *((holds(f"{name}.f32 %p0, {NAN}, {INFINITY}"), 1) for name in ("equ", "neu", "ltu", "leu", "gtu", "geu", "nan")),
    ("mov.u32 %r0, 1; mov.pred %p0, 0; @%p0 add.s32 %r0, %r0, 2; @!%p0 add.s32 %r0, %r0, 4", 5),
    ("mov.u32 %r0, 1; { .reg .b16 %r0; mov.u16 %r0, 2; } add.s32 %r0, %r0, 2", 3),
]


@pytest.mark.parametrize(("body", "expected"), INSTRUCTIONS, ids=[body for body, _ in INSTRUCTIONS])
def test_instruction(gpu, body, expected):
    assert evaluate(gpu, body) == expected % 2**32


def test_the_instructions_above_are_real_ptx():
    assert assemble(module(";\n".join(body for body, _ in INSTRUCTIONS))).registers > 0


@pytest.mark.parametrize("body", ["brev.b32 %r0, 1", "add.sat.s32 %r0, 1, 1", "bar.warp.sync 3"])
def test_an_unknown_instruction_or_modifier_faults(gpu, body):
    with pytest.raises(Fault, match="unknown instruction"):
        evaluate(gpu, body)


@functools.cache
def as_kernel(body):
    helper = device(body)

    @kernel(threads=THREADS, name=body.__name__)
    def sample(data: Address, flaw: Int32):
        helper(ptx.thread_index(), data + ptx.block_x() * THREADS * 16, ptx.shared_base(), flaw)

    return sample


def run(gpu, body, flaw=0, blocks=3):
    """Each block has 16 bytes a thread of global and of shared memory. Gives the first word of each thread's."""
    data = gpu.to_device(np.zeros((blocks, THREADS, 4), np.int32))
    launch_kernel(as_kernel(body), blocks, THREADS * 16, 0, data.address, flaw)
    return gpu.to_host(data, np.int32).reshape(blocks, THREADS, 4)[..., 0]


# Each of these is correct while `flaw` is 0.


def global_overrun(thread, data, shared, flaw):
    ptx.store8(data + thread * 16 + 15 + flaw, 1)


def global_underrun(thread, data, shared, flaw):
    ptx.load8(data + thread - flaw)


def global_misaligned(thread, data, shared, flaw):
    ptx.load128(data + 8 * flaw)


def shared_overrun(thread, data, shared, flaw):
    ptx.shared_store32(shared + thread * 16 + 12 + 4 * flaw, 1)


def shared_misaligned(thread, data, shared, flaw):
    ptx.shared_store64(shared + thread * 16 + 4 * flaw, (1, 2))


def half_written(thread, data, shared, flaw):
    ptx.shared_store16(shared + thread * 4, 1)
    if not flaw:
        ptx.shared_store16(shared + thread * 4 + 2, 1)
    ptx.shared_load32(shared + thread * 4)


def no_barrier_before_read(thread, data, shared, flaw):
    ptx.shared_store32(shared + thread * 4, 1)
    if not flaw or ptx.block_x() != 1:
        ptx.sync_block()
    ptx.shared_load32(shared + (thread ^ 1) * 4)


def no_barrier_before_overwrite(thread, data, shared, flaw):
    ptx.shared_store32(shared + thread * 4, 1)
    ptx.sync_block()
    ptx.shared_load32(shared + 20)
    if not flaw:
        ptx.sync_block()
    ptx.shared_store32(shared + thread * 4, 2)


def same_value_from_two_threads(thread, data, shared, flaw):
    ptx.shared_store32(shared + (thread >> flaw) * 4, 1)


def syncwarp_between_warps(thread, data, shared, flaw):
    ptx.shared_store32(shared + thread * 4, 1)
    ptx.sync_warp()
    ptx.shared_load32(shared + (thread ^ 16 << flaw) * 4)


def syncwarp_before_overwriting_another_warps_read(thread, data, shared, flaw):
    ptx.shared_store32(shared + thread * 4, 1)
    ptx.sync_block()
    ptx.shared_load32(shared + (thread ^ 16 << flaw) * 4)
    ptx.sync_warp()
    ptx.shared_load32(shared + thread * 4)
    ptx.shared_store32(shared + thread * 4, 2)


def copy_still_in_flight(thread, data, shared, flaw):
    for group in loop(2):
        if thread < 32:
            ptx.copy_async16(shared + thread * 32 + group * 16, data, 16)
        ptx.commit_copies()
    ptx.wait_copies(1)
    if thread < 32:
        ptx.shared_load32(shared + thread * 32 + flaw * 16)


def copy_never_committed(thread, data, shared, flaw):
    ptx.copy_async16(shared + thread * 16, data, 16)
    if not flaw:
        ptx.commit_copies()
    ptx.wait_copies(0)
    ptx.shared_load32(shared + thread * 16)


def barrier_before_the_wait(thread, data, shared, flaw):
    ptx.copy_async16(shared + thread * 16, data, 16)
    ptx.commit_copies()
    ptx.sync_block()
    ptx.wait_copies(0)
    if not flaw:
        ptx.sync_block()
    ptx.load_matrices(shared + (thread ^ 32) * 16)


def barrier_skipped(thread, data, shared, flaw):
    if thread >= 32 * flaw:
        ptx.sync_block()
    ptx.store32(data + thread * 16, 1)


def barrier_in_uneven_loop(thread, data, shared, flaw):
    for _ in loop(2 + flaw * (thread >> 5)):
        ptx.sync_block()
    ptx.store32(data + thread * 16, 1)


def shuffle_skipped(thread, data, shared, flaw):
    value = thread
    if thread < 32 + flaw:
        value = ptx.shuffle_xor_i32(value, 1)
    ptx.store32(data + thread * 16, value)


def shuffle_after_exit(thread, data, shared, flaw):
    if thread < 32 + flaw:
        ptx.store32(data + thread * 16, ptx.shuffle_xor_i32(thread, 1))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (global_overrun, "global access out of bounds"),
        (global_underrun, "global access out of bounds"),
        (global_misaligned, "misaligned 16-byte global"),
        (shared_overrun, "shared access out of bounds"),
        (shared_misaligned, "misaligned 8-byte shared"),
        (half_written, "uninitialised"),
        (no_barrier_before_read, "race: read after another thread's write"),
        (no_barrier_before_overwrite, "race: write after another thread's read"),
        (same_value_from_two_threads, "race: two threads write at once"),
        (syncwarp_between_warps, "race: read after"),
        (syncwarp_before_overwriting_another_warps_read, "race: write after"),
        (copy_still_in_flight, "before its cp.async was awaited"),
        (copy_never_committed, "before its cp.async was awaited"),
        (barrier_before_the_wait, "race: read after"),
        (barrier_skipped, "divergent barrier"),
        (barrier_in_uneven_loop, "divergent barrier"),
        (shuffle_skipped, "divergent warp collective"),
        (shuffle_after_exit, "divergent warp collective"),
    ],
)
def test_a_planted_bug_is_caught_and_its_fix_is_not(gpu, body, message):
    run(gpu, body, flaw=0)
    with pytest.raises(Fault, match=f"^{body.__name__}: .*{message}"):
        run(gpu, body, flaw=1)


def test_freed_memory_and_other_devices_memory_fault(gpu):
    with pytest.raises(Fault, match="use after free"):
        launch_kernel(as_kernel(global_underrun), 1, 0, 0, Allocation(THREADS, 0, 0).address, 0)
    with driver.use_device(1):
        elsewhere = Allocation(THREADS, 1, 0)
    assert (driver.current_device(), driver.device_of(elsewhere.address), driver.device_of(64)) == (0, 1, None)
    with pytest.raises(Fault, match="memory of device 1"):
        launch_kernel(as_kernel(global_underrun), 1, 0, 0, elsewhere.address, 0)


def test_divergent_loops_reconverge(gpu):
    def collatz(thread, data, shared, flaw):
        value, steps = thread + ptx.block_x() + 1, 0
        while value != 1 and steps < 40:
            value = 3 * value + 1 if value & 1 else value >> 1
            steps += 1
        ptx.store32(data + thread * 16, ptx.shuffle_xor_i32(steps, 1))

    def steps_from(value):
        return 0 if value == 1 else 1 + steps_from(3 * value + 1 if value & 1 else value // 2)

    expected = [[min(steps_from((thread ^ 1) + block + 1), 40) for thread in range(THREADS)] for block in range(3)]
    assert run(gpu, collatz).tolist() == expected


def test_threads_may_exit_before_a_barrier_and_blocks_may_differ(gpu):
    def rotate(thread, data, shared, flaw):
        if thread >= 40:
            ptx.store32(data + thread * 16, -1)
            return
        value = thread
        for _ in loop(ptx.block_x() & 3):
            ptx.shared_store32(shared + thread * 4, value)
            ptx.sync_block()
            value = ptx.shared_load32(shared + (thread + 1) % 40 * 4)
            ptx.sync_block()
        ptx.store32(data + thread * 16, value)

    block, thread = np.indices((300, THREADS))
    np.testing.assert_array_equal(run(gpu, rotate, blocks=300), np.where(thread < 40, (thread + block % 4) % 40, -1))


def test_fresh_memory_is_poison_and_huge_memory_is_addressable(gpu):
    assert np.isnan(gpu.to_host(Allocation(16, 0, 0), np.float32)).all()
    huge = Allocation(2**32 + 1024, 0, 0)
    driver.zero(huge.address, huge.nbytes, 0)
    launch_kernel(as_kernel(global_overrun), 1, 0, 0, huge.address + 2**32, 0)
    assert gpu.memory.view(huge.address + 2**32, 1024).sum() == THREADS


@pytest.mark.parametrize(("stride", "sector_use", "conflict"), [(4, 1.0, 1), (8, 0.5, 2), (16, 0.25, 4)])
def test_traffic_is_recorded(gpu, stride, sector_use, conflict):
    def strided(thread, data, shared, stride):
        ptx.shared_store32(shared + thread * stride, ptx.load32(data + thread * stride))

    gpu.profile = True
    data = Allocation(THREADS * 16, 0, 0)
    launch_kernel(as_kernel(strided), 1, THREADS * 16, 7, data.address, stride)
    (launch,) = gpu.launches
    assert (launch.name, launch.stream, launch.count("ld", "global"), launch.count("mma")) == ("strided", 7, THREADS, 0)
    offsets = np.arange(data.nbytes)
    expected = (offsets % stride < 4) & (offsets < THREADS * stride)
    np.testing.assert_array_equal(launch.accesses_per_byte(data.address, data.nbytes), expected)
    assert launch.sector_use(data.address, data.nbytes) == sector_use
    assert launch.worst_bank_conflict() == conflict


def test_a_broadcast_counts_every_reader_but_is_no_bank_conflict(gpu):
    gpu.profile = True
    data = Allocation(16, 0, 0)
    launch_kernel(as_kernel(global_misaligned), 1, 0, 0, data.address, 0)
    assert gpu.launches[0].accesses_per_byte(data.address, 16).tolist() == [THREADS] * 16
    run(gpu, no_barrier_before_overwrite)
    assert gpu.launches[1].worst_bank_conflict() == 1


def test_the_stand_in_logs_transfers_and_waits(gpu):
    memory, result = Allocation(8, 0, 3), np.zeros(2, np.int32)
    driver.upload(memory.address, np.array([5, 6], np.int32), 3)
    driver.zero(memory.address, 4, 3)
    driver.wait_for(4, 3)
    driver.download(result, memory.address, 4)
    driver.synchronize(4)
    launch_kernel(as_kernel(global_overrun), (5, 0), 0, 3, memory.address, 0)
    del memory
    assert result.tolist() == [0, 6]
    assert [event.kind for event in gpu.events] == [
        *("allocate", "upload", "zero", "wait_for", "download", "synchronize", "free")
    ]
    assert gpu.logged("wait_for") == [Event("wait_for", 4, 3)]


def test_the_stand_in_mirrors_the_driver():
    def parameters(function):
        return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]

    public = {name for name, value in inspect.getmembers(driver, inspect.isfunction) if name[0] != "_"}
    assert public - set(REPLACED) == {"check_host_array", "grid_shape", "require_compiler"}
    for name in REPLACED:
        assert parameters(getattr(InterpretedGPU(), name)) == parameters(getattr(driver, name))

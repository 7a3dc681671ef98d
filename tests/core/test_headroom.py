"""A size that does not fit is refused, at once and by type, before the system can kill the process for it."""

import io
import sys

import numpy as np
import pytest
from support.processes import run

import numkv
from numkv.core import headroom
from numkv.cpu.runtime import thread_pool

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems do not tell what is left")
MIB = 2**20

CAPPED = """
    import resource
    import numpy as np, numkv
    from numkv.core import headroom
    from numkv import Batch, PagedCache

    def cap(room):
        mapped = 1024 * headroom._figures(headroom._PROC / "self/status", "VmSize")[0]
        resource.setrlimit(resource.RLIMIT_AS, (mapped + room, resource.RLIM_INFINITY))

    def many(*shape, dtype="f4"):
        return np.broadcast_to(np.zeros((), dtype), shape)

    def wrapped(*shape, dtype="f4"):
        return PagedCache(many(*shape, dtype=dtype), many(*shape, dtype=dtype))
"""
TOO_LARGE = [
    "PagedCache.allocate(n, 16, 8, 16)",
    "PagedCache.allocate(n, 1, 1, 32, dtype='int4', k_scale=1.0, v_scale=1.0)",
    "PagedCache.allocate(0, 1, n, 1, dtype='int8', k_scale=1.0)",
    "PagedCache.allocate(1, 1, 1, 1, dtype='int8', k_scale=many(n))",
    "wrapped(1, 1, n, 1, dtype='float8_e5m2')",
    "numkv.KVCache(2, 8, 16, num_blocks=n)",
    "numkv.KVCache(n, 1, 1, num_blocks=1)",
    "numkv.KVCache(64, 8, 16, max_bytes=8 * n)",
    "numkv.DynamicCache().update(many(1, 1, n, 16), many(1, 1, n, 16), 0)",
    "Batch([range(n)], [1], block_size=16)",
    "Batch([range(n**3)], [1], block_size=16)",
    "Batch([range(10**5)] * 10**5, [1] * 10**5, block_size=16)",
    "Batch([[0]] * 10**5 + [[0] * 10**5], [1] * (10**5 + 1), block_size=16).block_tables",
    "Batch(many(1, n, dtype='i1'), [1], block_size=16)",
    "Batch(many(n, 0, dtype='i1'), many(n, dtype='i1'), block_size=16)",
    "Batch(many(0, n, dtype='i1'), [], block_size=16)",
    "Batch([[0]], [1], [n], block_size=16).positions",
    "Batch([[0]], [n], [n], block_size=n).slot_mapping",
    "numkv.write_kv(many(n, 1, 16), many(n, 1, 16), cache, Batch([[0]], [1], [n], block_size=16))",
    "numkv.write_kv(many(n, 1, 16), many(n, 1, 16), cache, range(n))",
    "numkv.read_kv(cache, many(n, dtype='i8'))",
    "numkv.read_kv(wrapped(1, 1, n, 16), [0])",
    "numkv.copy_blocks(cache, range(n), range(n))",
    "numkv.paged_attention(many(n, 1, 16), cache, Batch([[0]], [1], [n], block_size=16))",
    "numkv.paged_attention(many(1, n, 16), cache, step)",
    "numkv.paged_attention(many(1, 1, 16), cache, step, sinks=many(n))",
    "numkv.paged_attention(many(1, 1, 16), cache, step, alibi_slopes=range(n))",
    "numkv.attention(many(n, 1, 1, 16), many(n, 1, 1, 16), many(n, 1, 1, 16))",
    "numkv.attention(many(1, 1, 1, n), many(1, 1, 1, n), many(1, 1, 1, 1))",
    "numkv.attention(many(1, 1, 1, 1), many(1, 1, 1, 1), many(1, 1, 1, n))",
    "numkv.attention_mass(many(n, 1, 16), cache, Batch([[0]], [1], [n], block_size=16))",
    "numkv.attention_mass(many(1, 1, 1), wrapped(1, n, 1, 1), Batch([[0]], [n], block_size=n))",
    "numkv.merge_attention(many(n, 1, 1), many(n, 1))",
    "numkv.merge_attention([many(n, 16)], [many(n)])",
    "numkv.rope_tables(128, n)",
    "numkv.rope_tables(n, 0)",
    "numkv.apply_rope(many(1, n, 2), [0], *numkv.rope_tables(2, 1))",
]


@pytest.mark.parametrize("limit", ["cap(2**29)", "headroom.memory_room = lambda: 2**29; cap(2**34)"])
def test_absurd_sizes_are_refused_before_they_take_memory(limit):
    """The second limit is as a control group's: the system would grant much more."""
    code = f"""
    cache, step = PagedCache.allocate(4, 16, 1, 16), Batch([[0]], [1], block_size=16)
    numkv.paged_attention(many(1, 1, 16), cache, step)
    numkv.apply_rope(many(1, 1, 2), [0], *numkv.rope_tables(2, 1))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    {limit}
    for n in 2**29, 2**40:
        for call in {TOO_LARGE}:
            try:
                eval(call)
                print(call, "was accepted")
            except numkv.NumKVError as error:
                if not isinstance(error, numkv.BoundsError if "write_kv" in call and "Batch" in call else MemoryError):
                    print(call, repr(error))
            except BaseException as error:
                print(call, repr(error))
            if resource.getrusage(resource.RUSAGE_SELF).ru_maxrss > peak + 2**17:
                raise SystemExit(call + " took over 128 MiB")
    assert not cache.key_cache.any()
    """
    assert run(CAPPED + code) == ""


def test_with_no_room_for_a_thread_a_call_runs_without_and_a_small_allocation_fails_by_type():
    code = """
    from numkv.cpu.runtime import thread_pool
    from support.workout import Decode
    thread_pool.compile_pools()
    decode = Decode()
    numkv.read_kv(decode.cache, [0])
    cap(2**22)
    decode.check()
    try:
        [numkv.read_kv(decode.cache, np.zeros(2**15, int)) for _ in range(50)]  # malloc has some in reserve
    except numkv.OutOfMemoryError as error:
        print(error)
    """
    output = run(CAPPED + code, NUMBA_NUM_THREADS=2, OPENBLAS_NUM_THREADS=1)
    assert output == "a result of shape (32768, 2, 64) would take 8.0 MiB of memory, but the system refused it"


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Writes the files from which Linux's figures are read. The machine has 1 GiB available."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))

    monkeypatch.setattr(headroom, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(headroom, "_CGROUPS", tmp_path / "cg")
    monkeypatch.setattr(headroom, "_granted", type(headroom._granted)())
    write({"proc/meminfo": "MemFree: 1 kB\nMemAvailable: 1048576 kB\nSwapFree: 0 kB\n", "proc/self/cgroup": "0::/\n"})
    return write


def version_2(folder, limit, used=0):
    stat = f"anon 5\ninactive_file {3 * MIB}\nactive_file {MIB}\n"
    return {f"{folder}/memory.max": limit, f"{folder}/memory.current": used, f"{folder}/memory.stat": stat}


NESTED = {"proc/self/cgroup": "0::/pod/app\n"}
SWAP = {"proc/meminfo": "MemAvailable: 1048576 kB\nSwapFree: 2048 kB\n"}
VERSION_1 = {
    "proc/self/cgroup": "5:cpu:/other\n4:memory:/docker/unseen\n0::/\n",
    "cg/memory/memory.limit_in_bytes": 300 * MIB,
    "cg/memory/memory.usage_in_bytes": 100 * MIB,
    "cg/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {MIB}\ntotal_active_file {MIB}\n",
}


@pytest.mark.parametrize(
    ("files", "mebibytes"),
    [
        ({}, 1024),
        (SWAP, 1026),
        (version_2("cg", "max"), 1024),
        (version_2("cg", 200 * MIB, 50 * MIB), 154),
        (version_2("cg", 200 * MIB) | SWAP, 206),
        (version_2("cg", 200 * MIB) | SWAP | {"cg/memory.swap.max": 0}, 204),
        (NESTED | version_2("cg/pod", 100 * MIB, 90 * MIB) | version_2("cg/pod/app", 80 * MIB), 14),
        (VERSION_1, 202),
    ],
)
def test_the_tightest_limit_counts_and_cached_files_do_not(system, files, mebibytes):
    system(files)
    assert headroom.memory_room() == mebibytes * MIB


def quota_1(folder, quota):
    return {f"cg/cpu/{folder}/cpu.cfs_quota_us": quota, f"cg/cpu/{folder}/cpu.cfs_period_us": 50_000}


NESTED_1 = {"proc/self/cgroup": "3:cpuset:/other\n2:cpuacct,cpu:/pod/app\n0::/\n"}


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 64),
        ({"proc/self/cgroup": "nonsense"}, 64),
        ({"cg/cpu.max": "max 100000\n"}, 64),
        ({"cg/cpu.max": "200000 100000\n"}, 2),
        ({"cg/cpu.max": "250000 100000\n"}, 3),
        ({"cg/cpu.max": "1000 100000\n"}, 1),
        ({"cg/cpu.max": "9900000 100000\n"}, 64),
        (NESTED | {"cg/pod/cpu.max": "200000 100000", "cg/pod/app/cpu.max": "max 100000"}, 2),
        (NESTED | {"cg/pod/cpu.max": "200000 100000", "cg/pod/app/cpu.max": "800000 100000"}, 2),
        (NESTED | {"cg/pod/cpu.max": "800000 100000", "cg/pod/app/cpu.max": "30000 10000"}, 3),
        (NESTED_1 | quota_1("pod/app", -1) | quota_1("other", 50_000), 64),
        (NESTED_1 | quota_1("pod/app", -1) | quota_1("pod", 100_000), 2),
        (NESTED_1 | quota_1("", 200_000), 4),  # a container sees its own group as the root
    ],
)
def test_the_tightest_cpu_quota_sets_the_threads_unless_the_user_does(system, monkeypatch, files, threads):
    system(files)
    monkeypatch.setattr(thread_pool, "THREADS", 64)
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    assert thread_pool._default_threads() == threads
    monkeypatch.setenv("NUMBA_NUM_THREADS", "64")
    assert thread_pool._default_threads() == 64


def test_the_tightest_limit_on_threads_counts(system, monkeypatch):
    import resource

    limits = {resource.RLIMIT_NPROC: (500, 500)}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: limits.get(kind, (resource.RLIM_INFINITY,) * 2))
    assert headroom.thread_room() == 0
    system({"proc/loadavg": "0.1 0.2 0.3 2/480 999\n"})
    assert headroom.thread_room() == 20
    system(NESTED | {"cg/pod/app/pids.max": "max", "cg/pod/pids.max": 12, "cg/pod/pids.current": 9})
    assert headroom.thread_room() == 3


def test_caches_that_fit_one_by_one_are_refused_together_until_they_are_written_or_dropped(system):
    def allocate():
        return numkv.PagedCache.allocate(80, 1024, 4, 64)

    system(version_2("cg", 196 * MIB))
    held = [allocate(), allocate()]
    with pytest.raises(numkv.OutOfMemoryError, match=r"a cache of 80 blocks would take 80.0 MiB of memory, but only"):
        allocate()
    held[0].key_cache[:] = held[0].value_cache[:] = 1  # the system now counts these itself
    held.append(allocate())
    held.append(held)
    del held
    with pytest.raises(numkv.OutOfMemoryError):
        numkv.KVCache(num_layers=100, num_kv_heads=4, head_dim=64, num_blocks=256)
    assert numkv.KVCache(num_layers=20, num_kv_heads=4, head_dim=64, num_blocks=256).free_blocks == 256


def test_a_dynamic_cache_that_cannot_grow_stays_as_it_was(system):
    cache, token = numkv.DynamicCache(), np.ones((1, 1, 1, 64), np.float32)
    cache.update(token, token, 0)
    with pytest.raises(numkv.OutOfMemoryError):
        cache.update(*[np.broadcast_to(token, (1, 1, 2**22, 64))] * 2, 0)
    assert np.array_equal(cache.update(token, token, 0)[0], np.ones((1, 1, 2, 64)))


def test_each_large_array_asks_before_it_is_made(tmp_path, monkeypatch):
    kv, rows = numkv.KVCache(1, 1, 16, num_blocks=4), np.ones((3, 1, 16), np.float32)
    kv.add("a", [1, 2, 3])
    with kv.step({"a": [1, 2, 3]}) as step:
        step.attend(0, rows, rows, rows)
    kv.save("a", tmp_path / "saved")
    (long := numkv.KVCache(1, 1, 16, num_blocks=1)).add("a", range(100))
    (full := numkv.KVCache(1, 1, 16, num_blocks=1)).load("a", tmp_path / "saved")
    cache, out = numkv.PagedCache.allocate(2, 16, 1, 16), np.empty_like(rows)
    first, second, ragged = (numkv.Batch([[0, 1], [0]], [length, 1], [2, 1], block_size=16) for length in (18, 19, 20))
    numkv.paged_attention(rows, cache, first, out=out)  # so that the next step's call may be replayed
    monkeypatch.setattr(headroom, "UNCHECKED_BYTES", 1)
    for what, room, call in [
        ("a copy of sequence 'a'", 0, lambda: kv.save("a", tmp_path / "other")),
        ("the file's tensors", 0, lambda: kv.load("b", tmp_path / "saved")),
        ("the file's bytes", 2 * 16 * 16 * 2, lambda: long.save("a", io.BytesIO())),
        ("the rows that move", 0, lambda: kv.keep("a", [[[1, 2]]])),
        ("the tokens that move", 0, lambda: full.keep("a", [[[1, 2]]])),
        ("a tree of 100 tokens", 9999, lambda: kv.step({"a": [0] * 100}, {"a": [-1] * 100})),
        ("native byte order", 0, lambda: numkv.attention(*[rows[None].astype(rows.dtype.newbyteorder())] * 3)),
        ("block_tables", 0, lambda: ragged.block_tables),
        ("the plan of this step", 0, lambda: numkv.paged_attention(rows, cache, second, out=out)),
        ("the cache", 0, lambda: numkv.KVCache(2**61, 1, 1, num_blocks=1)),
        ("the cache", MIB, lambda: numkv.KVCache.from_layers([numkv.AttentionLayer(1, 1)] * 999, max_bytes=2**17)),
    ]:
        monkeypatch.setattr(headroom, "memory_room", lambda room=room: room)
        with pytest.raises(numkv.OutOfMemoryError, match=what):
            call()
    assert ("b" in kv, (tmp_path / "other").exists()) == (False, False)

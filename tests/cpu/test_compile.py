"""What gets compiled, and the cache of compiled code."""

import itertools
import shutil
import tracemalloc

import numpy as np
import pytest
from support.processes import PACKAGE, output_of, run, start
from support.values import FLOATS, INDEX_DTYPES, INPUT_FLOATS, LAYOUTS
from support.workout import use_every_operation, use_other_systems_operators, use_rounded_blocks

import numkv
from numkv.core import kernel_cache
from numkv.core.formats import CHANNEL_FORMATS
from numkv.cpu.compiler import jit

CACHE_DTYPES = [*FLOATS, "float8_e4m3fn", "float8_e5m2", "int8", "int4"]
VARIANTS = {
    "kernels": 10,
    "ways in, the replay and a table filler": 8,
    "the own threads' two functions, a pool's main function and a lender's clock": 4,
    "widening, narrowing and two sweeps for each cache format and uint8": 4 * (len(CACHE_DTYPES) + 1),
    "float64, bool, int32, all of int8 and finite e4m3": 7,
    "two sweeps in integers and the rounding of queries, for int8 and int4": 6,
    "rounding, widening and two sweeps for each format that is scaled by channel": 8,
    "rescaling each way, folding scales, and staging": 4,
}
MOST_VARIANTS = sum(VARIANTS.values())


def test_the_number_of_compiled_variants_is_capped():
    others = zip(*map(itertools.cycle, (LAYOUTS, (16, 48, 64, 32, 128), INDEX_DTYPES)), strict=True)
    for dtype in itertools.product(CACHE_DTYPES, repeat=2):
        for query_dtype in INPUT_FLOATS:
            use_every_operation(dtype, query_dtype, *next(others))
    for dtype, (dim, block_size) in itertools.product(CHANNEL_FORMATS, [(64, 32), (24, 48)]):
        use_rounded_blocks(dtype, "float32", dim, block_size)
    for dtype in FLOATS:
        use_other_systems_operators(dtype)
    ours = [name for name in jit.compiled if name.startswith("numkv") and "Tally" not in name]
    assert 0 < len(ours) <= MOST_VARIANTS, ours


def test_importing_numkv_imports_no_compiler():
    assert run("import sys, numkv; print('numba' in sys.modules or 'llvmlite' in sys.modules)") == "False"


@pytest.mark.parametrize("queries", [1, 40, 700])
def test_attention_needs_no_memory_that_grows_with_the_context(queries):
    def peak_bytes(length):
        cache = numkv.PagedCache.allocate(length // 64, 64, 1, 32)
        query = np.ones((queries, 2, 32), np.float32)
        batches = [numkv.Batch([range(length // 64)], [length], [queries], block_size=64) for _ in range(2)]
        out = numkv.paged_attention(query, cache, batches[0])
        tracemalloc.start()
        numkv.paged_attention(query, cache, batches[1], out=out)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert peak_bytes(131072) < peak_bytes(8192) + 16384 < 2**18


WATCHED = """
    from numkv.cpu.compiler import jit, pipeline
    compiled, compile_ = [], pipeline._compile
    pipeline._compile = lambda *args, **options: compiled.append(args) or compile_(*args, **options)
    {}
    print(result, "compiled" if compiled else "cached")
"""
READ_BACK = WATCHED.format("""import numpy as np, numkv
    cache = numkv.PagedCache.allocate(1, 1, 1, 16, dtype="int8", k_scale=1.0, v_scale=1.0)
    key = np.full((1, 1, 16), 1000, np.float32)
    numkv.write_kv(key, key, cache, [0])
    result = cache.key_cache.max()""")
TWO_SMALL_KERNELS = WATCHED.format("""def doubled(number: int) -> int: return 2 * number
    def following(number: int) -> int: return number + 1
    result = jit.compile_entry(following)(jit.compile_entry(doubled)(63))""")


@pytest.fixture
def copy(tmp_path):
    """Options that run a private copy of the package, with an empty home and no compiled code."""
    package = shutil.copytree(PACKAGE, tmp_path / "site" / "numkv", ignore=shutil.ignore_patterns("__pycache__"))
    return {"package": package, "HOME": tmp_path / "home", "XDG_CACHE_HOME": None, "NUMBA_CACHE_DIR": None}


def test_a_change_to_a_helper_in_another_file_is_never_served_stale(copy):
    assert [run(READ_BACK, **copy) for _ in range(2)] == ["127 compiled", "127 cached"]
    files = set(copy["package"].rglob("*.kernel"))
    codecs = copy["package"] / "cpu/formats/codecs.py"
    codecs.write_text(codecs.read_text().replace("-127, 127", "-100, 100"))
    assert run(READ_BACK, **copy) == "100 compiled"
    assert set(copy["package"].rglob("*.kernel")) == files


def test_a_file_that_is_added_changed_or_moved_in_any_folder_changes_the_key(copy, monkeypatch):
    monkeypatch.setattr(kernel_cache, "_PACKAGE", copy["package"])
    file = copy["package"] / "new" / "constants.py"
    changes = file.parent.mkdir, file.touch, lambda: file.write_text("A = 1"), lambda: file.rename(file.with_stem("b"))
    keys = set()
    for change in changes:
        change()
        keys.add(kernel_cache._digest_source())
    assert len(keys) == len(changes)


def test_processes_fill_one_cache_together_and_damaged_files_are_replaced(copy, tmp_path):
    copy["NUMBA_CACHE_DIR"] = tmp_path / "shared"
    for process in [start(TWO_SMALL_KERNELS, **copy) for _ in range(4)]:
        assert output_of(process).startswith("127")
    assert run(TWO_SMALL_KERNELS, **copy) == "127 cached"
    first, second, *_ = files = [path for path in (tmp_path / "shared").rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".kernel"}
    first.write_bytes(first.read_bytes()[:100])
    second.write_bytes(second.read_bytes()[:-500] + bytes(500))
    assert [run(TWO_SMALL_KERNELS, **copy) for _ in range(2)] == ["127 compiled", "127 cached"]


def test_a_read_only_install_caches_at_home_and_works_with_nowhere_to_cache(copy):
    # A file in a folder's place refuses even root, whom permissions would not stop.
    (copy["package"] / "__pycache__").touch()
    assert [run(TWO_SMALL_KERNELS, **copy) for _ in range(2)] == ["127 compiled", "127 cached"]
    shutil.rmtree(copy["HOME"])
    copy["HOME"].touch()
    assert run(TWO_SMALL_KERNELS, **copy) == "127 compiled"

"""The list of kernel variants, and what `cuda/report.py` finds in them."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest
from support.values import QUANTISED

from numkv.cuda.compiler import ptx
from numkv.cuda.compiler.jit import kernel
from numkv.cuda.compiler.loops import loop, unroll
from numkv.cuda.compiler.scalars import Address, Int32, f32
from numkv.cuda.compiler.tiles import tile
from numkv.cuda.runtime.driver import ARCHITECTURES
from numkv.cuda.variants import variants

pytestmark = pytest.mark.cuda

SCRIPTS = Path(__file__).parents[2] / "cuda"
MOST_VARIANTS = 65


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    return importlib.import_module


@pytest.mark.parametrize("capability", ARCHITECTURES.values())
def test_variants_are_few_and_have_names_of_their_own(capability):
    names = [variant.name for variant in variants(capability)]
    assert len(set(names)) == len(names) <= MOST_VARIANTS


def test_the_variants_of_a_t4_fit_its_shared_memory():
    assert max(variant.shared_bytes for variant in variants((7, 5))) <= 64 * 1024


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_variant_assembles_without_spills_or_float64_and_within_the_budget(tmp_path, architecture):
    command = [sys.executable, SCRIPTS / "report.py", "--arch", architecture, "--out", tmp_path / "ptx"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    names, (needs, _, costs) = (
        [each.name for each in variants(ARCHITECTURES[architecture])],
        result.stdout.partition("\n\n"),
    )
    assert [line.split()[0] for line in needs.splitlines()[1:]] == names
    for name in names:
        assert f".target {architecture}" in (tmp_path / "ptx" / f"{name}.ptx").read_text()
    if architecture == "sm_90":
        counted = {line[:44].strip(): float(line.split()[-2]) for line in costs.splitlines()[1:]}
        writes = [f"write to {name}{scale}" for name in QUANTISED for scale in ("", ", static scale")]
        assert {*writes, *(name for name in names if "decode" in name)} <= counted.keys()
        assert 1 < min(counted.values()) <= max(counted.values()) <= 12.5


SASS = """
        /*0000*/                   MOV R1, R0 ;
        /*0010*/               @P0 EXIT ;
.L_x_0:
        /*0020*/                   LDG.E.128 R4, desc[UR4][R2.64] ;
        /*0030*/              @!P1 BRA `(.L_x_1) ;
        /*0040*/                   MUFU.EX2 R4, R4 ;
.L_x_1:
        /*0050*/                   BRA.DIV UR4, `(.L_x_3) ;
        /*0060*/              @!P2 BRA `(.L_x_2) ;
        /*0070*/                   WORK R8, R4, R6, R8 ;
.L_x_2:
        /*0080*/               @P3 BRA `(.L_x_0) ;
        /*0090*/                   STG.E.64 desc[UR4][R2.64], R8 ;
        /*00a0*/                   EXIT ;
.L_x_3:
        /*00b0*/                   BRA `(.L_x_2) ;
"""


@pytest.mark.parametrize(
    ("work", "before", "after"), [("HMMA.16816.F32", [], []), ("STG.E.128", ["MOV", "EXIT"], ["STG.E.64", "EXIT"])]
)
def test_the_plain_path_does_all_the_work_and_skips_the_options(script, work, before, after):
    path = script("sass").plain_path(SASS.replace("WORK", work))
    assert path == [*before, "LDG.E.128", "BRA", "BRA.DIV", "BRA", work, "BRA", *after]


def test_the_report_fails_on_a_kernel_over_the_budget(script, capsys):
    report, cost = script("report"), script("budget").Cost
    needs = "slow", 32, 1, 0, 0, 0, set()
    assert report.conclude([report.Report(*needs, [cost("write", 124, 10)])]) == 0
    assert report.conclude([report.Report(*needs, [cost("write", 125, 10)])]) == 1
    assert "slow exceeds the budget (write)" in capsys.readouterr().err


@kernel(threads=32)
def widened(data: Address):
    ptx.store_f32(data, ptx.load_f32(data) * 0.3)


@kernel(threads=32)
def indexed(data: Address, index: Int32):
    values = tile(64, f32(0))
    for i in loop(64):
        values[i] = ptx.load_f32(data + 4 * i)
    ptx.store_f32(data, values[index])


@kernel(threads=1024, min_blocks=2)
def crowded(data: Address):
    values = tile(64, f32(0))
    for i in unroll(64):
        values[i] = ptx.load_f32(data + 4 * (i + ptx.thread_index()))
    ptx.sync_block()
    for i in unroll(64):
        ptx.store_f32(data + 4 * (i + ptx.thread_index()), values[63 - i])


@pytest.mark.parametrize(
    ("flawed", "fault"),
    [(widened, "computes in float64"), (indexed, "has a stack frame"), (crowded, "spills")],
    ids=str,
)
def test_the_report_fails_on_a_flawed_kernel(script, tmp_path, capsys, flawed, fault):
    report = script("report")
    assert report.conclude([report.inspect(flawed, "sm_80", tmp_path)]) == 1
    assert f"{flawed.name} {fault}" in capsys.readouterr().err

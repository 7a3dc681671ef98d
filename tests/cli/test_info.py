"""`python -m numkv info`."""

import numba
import pytest
from support.processes import run

import numkv
from numkv.__main__ import main
from numkv.core import kernel_cache, strategy
from numkv.cpu.compiler import jit, target


def test_it_says_what_a_bug_report_needs_and_compiles_nothing(capsys, monkeypatch):
    monkeypatch.setenv("NUMBA_EXAMPLE", "7")
    compiled = set(jit.compiled)
    assert main(["info"]) == 0
    report = capsys.readouterr().out
    facts = (
        f"numkv {numkv.__version__}",
        f"numba {numba.__version__}",
        target.INSTRUCTION_SET,
        "NUMBA_EXAMPLE=7",
        "\nCUDA ",
    )
    for fact in *facts, f"strategy {strategy.chosen()}", f" {numkv.get_num_threads()} of ", *kernel_cache.folders():
        assert str(fact) in report
    assert set(jit.compiled) == compiled


@pytest.mark.cuda
def test_it_names_each_gpu(capsys):
    from support.cuda_bindings import fake_cuda

    with fake_cuda() as fake:
        fake.capabilities = [(8, 9), (9, 0)]
        numkv.show_config()
    report = capsys.readouterr().out
    assert "cuda:0 is A fake, with kernels for sm_80" in report
    assert "cuda:1 is A fake, with kernels for sm_90" in report


def test_each_part_that_is_broken_says_why():
    code = """
        import sys, numba.core.compiler, numkv
        sys.modules["numba_cuda"] = None
        del numba.core.compiler.CompileResult._rebuild
        numkv.show_config()
    """
    report = run(code, NUMKV_THREAD_STRATEGY="fast")
    assert "instruction set  unavailable: numkv needs numba.core.compiler.CompileResult._rebuild, which" in report
    assert "threads          unavailable: NUMKV_THREAD_STRATEGY is 'fast'" in report
    assert "CUDA             unavailable: CUDA needs the numba-cuda package" in report


def test_settings_that_would_be_refused_are_reported(capsys, monkeypatch):
    def refuse():
        raise numkv.BackendUnavailableError("this processor lacks it")

    monkeypatch.setattr(target, "check_runs_here", refuse)
    monkeypatch.setattr(strategy, "chosen", strategy.chosen.__wrapped__)
    monkeypatch.setenv(strategy.VARIABLE, "fast")
    numkv.show_config()
    report = capsys.readouterr().out
    assert "this processor lacks it" in report
    assert "is 'fast', but must be" in report

"""The one private part of torch that numkv uses, and what it does without it."""

import types
from pathlib import Path

import pytest

from numkv.interop.torch_tensors import stream_handle

torch = pytest.importorskip("torch")


def test_cuda_get_current_raw_stream():
    """A build without CUDA lacks the function, but has its declaration."""
    declarations = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text()
    assert "def _cuda_getCurrentRawStream(device: _int) -> _int:" in declarations


def test_without_it_the_public_way_gives_the_stream(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda ordinal: types.SimpleNamespace(cuda_stream=70 + ordinal))
    monkeypatch.delattr(torch._C, "_cuda_getCurrentRawStream", raising=False)
    assert stream_handle(1) == 71

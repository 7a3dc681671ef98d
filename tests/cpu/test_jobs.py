"""A kernel refuses a job that would crash compiled code."""

import numpy as np
import pytest

from numkv.cpu.kernels.transfer import NO_MOVE, Move, Transfer, transfer_tokens

JOB = Transfer(
    keys=NO_MOVE, values=NO_MOVE, source_slots=None, target_slots=None, tokens=0, streams=False, plain_rows=False
)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (tuple(JOB), "a Transfer must be filled by name"),
        (NO_MOVE, "a Transfer must be filled by name"),
        (JOB._replace(values=NO_MOVE[:2]), "a Move must be filled by name"),
        (JOB._replace(target_slots=[0]), "Transfer.target_slots is a list"),
        (JOB._replace(keys=Move(source=np.ones((1, 1, 1)), target=0)), "Move.target is a int"),
    ],
)
def test_a_job_with_other_fields_is_refused(job, message, monkeypatch):
    monkeypatch.setattr(transfer_tokens, "_checked", None)
    with pytest.raises(TypeError, match=message):
        transfer_tokens.launch(job, 0)

"""The tools in tests/proofs take too long for every run, so this only sees that they still fit the package."""

import ast
from pathlib import Path

from proofs.mutants import find_mutants
from support.processes import run

PROOFS = str(Path(__file__).parents[1] / "proofs")
SNIPPET = """
def write(slots, stop):
    check_axes("slots", slots)
    if not 0 <= slots[0] < stop or stop % 2:
        raise BoundsError("slots", "")
"""


def test_each_kind_of_mutant_is_found():
    assert [mutant.name.partition(": ")[2] for mutant in find_mutants("ops/write.py", ast.parse(SNIPPET))] == [
        "no check_axes('slots', slots)",
        "without not 0 <= slots[0] < stop",
        "without 0 <= slots[0]",
        "0 <= slots[0] -> 0 <= slots[0] + 1",
        "without slots[0] < stop",
        "slots[0] < stop -> slots[0] <= stop",
        "without stop % 2",
        "no raise if not 0 <= slots[0] < stop or stop % 2",
    ]


def test_the_proofs_name_only_what_the_package_has():
    code = f"import sys; sys.path.insert(0, {PROOFS!r}); import bounds, planted, switchboard as s; print(*s.outdated())"
    assert run(code) == ""


def test_a_mutant_is_felt_and_can_be_switched_on():
    code = f"""
        import contextlib, sys
        sys.path.insert(0, {PROOFS!r})
        import switchboard
        switchboard.install()
        import numkv
        with contextlib.suppress(numkv.BoundsError):
            numkv.shard_heads(2, 2, 2, 2)
        [name] = (name for name in switchboard.noticed if "->" in name)
        switchboard.activate(name)
        print(numkv.shard_heads(2, 2, 2, 2)[0])
    """
    assert run(code) == "slice(2, 3, None)"

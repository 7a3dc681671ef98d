"""Race numkv against the fastest CPU peers, in turns, and compare each ratio with its target.

    pip install '.[race]'
    pip install --no-deps openvino==2026.5.1 amd-pace==1.3.0   # without their telemetry and server
    python cpu/race.py --json race.json          # every row; or some: D2:bf16 P1 int8
    python cpu/publish.py race.json --chart race.png

A ratio is the fastest peer's time over numkv's: above 1, numkv wins. Exits with 1 if a row falls short.
vLLM's kernels join if VLLM_CPU_LIB names their library. Inputs are kept in build/race, or in NUMKV_RACE_DIR.
"""

import argparse
import os
import shlex
import sys
from pathlib import Path

from inputs import expected
from results import Outcome, Timing, save, summary
from rows import PEER_TOLERANCE, QUANTISED, TARGETS, THREADS, WORK, Entry, Work, peers, select
from worker import RefusedError, Worker, take_turns


class Field:
    """A worker for each contender, kept from row to row."""

    def __init__(self) -> None:
        self.versions: dict[str, str] = {}
        self._workers: dict[str, Worker] = {}
        self._environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")},
            **dict.fromkeys(("NUMBA_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"), str(THREADS)),
        }

    def worker(self, entry: Entry) -> Worker:
        return self._workers.setdefault(entry.process, Worker(self._environment))

    def _prepared(self, entry: Entry) -> float:
        self.versions[Entry(entry.contender, entry.dtype).label], error = self.worker(entry).answer()
        return error

    def _admit(self, work: Work, entry: Entry, notes: list[str]) -> list[tuple[Entry, float]]:
        """A peer that was asked to prepare, or its stand-in, with its error; or neither."""
        try:
            error = self._prepared(entry)
        except RefusedError as refusal:
            if entry.stand_in is None:
                notes.append(f"{entry.label} is left out. {refusal}")
                return []
            notes.append(f"{entry.label} refuses this row, so {entry.stand_in.label} stands in. {refusal}")
            self.worker(entry).ask("prepare", work, entry.stand_in)
            return self._admit(work, entry.stand_in, notes)
        if not error < PEER_TOLERANCE:
            notes.append(f"{entry.label} is left out. Its error is {error:.0e}")
        return [(entry, error)]

    def race(self, work: Work, ours: Entry, rivals: list[Entry], rounds: int) -> tuple[list[Timing], list[str]]:
        """The timings of `ours`, of the machine's limit and of the rivals that ran; and notes on the others."""
        limit = Entry("limit", ours.dtype)
        for name in self._workers.keys() - {entry.process for entry in (ours, limit, *rivals)}:
            self._workers[name].call("release")
        expected(work)  # Once here, and not by every worker at once.
        self.worker(ours).ask("prepare", work, ours)
        running = [(ours, self._prepared(ours))]
        for entry in (limit, *rivals):
            self.worker(entry).ask("prepare", work, entry)
        running.append((limit, self._prepared(limit)))
        notes: list[str] = []
        for entry in rivals:
            running += self._admit(work, entry, notes)
        times = take_turns([self.worker(entry) for entry, _ in running], rounds)
        return [Timing(entry.label, error, own) for (entry, error), own in zip(running, times, strict=True)], notes

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"WORK:DTYPE, WORK or DTYPE; work is {' '.join(WORK)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--layout", choices=("NHD", "HND", "NZ"), help="of numkv's cache; its own choice unless given")
    parser.add_argument("--target", type=float, help="one target for the chosen rows, instead of their own")
    parser.add_argument("--json", type=Path, metavar="FILE", help="keep the results, rewritten after each row")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds is {options.rounds}, but must be at least 1")
    try:
        rows = select(options.rows)
    except ValueError as error:
        parser.error(str(error))

    field, outcomes = Field(), []
    try:
        for name, dtype in rows:
            entry = Entry("numkv", dtype, {"layout": options.layout})
            own = [Entry("numkv", "fp16", entry.options, "float16")] * (dtype in QUANTISED)
            (ours, limit, *others), notes = field.race(
                WORK[name], entry, own + peers(WORK[name], dtype), options.rounds
            )
            float16, target = others.pop(0) if own else None, options.target or TARGETS[name][dtype]
            outcomes.append(Outcome(name, dtype, target, ours, limit, others, notes, float16))
            print(outcomes[-1], flush=True)
            if options.json:
                save(options.json, outcomes, field.versions, shlex.join(["python", *sys.argv]))
    except RefusedError as refusal:
        sys.exit(f"{name}:{dtype} could not be run. {refusal}")
    finally:
        field.close()
    print(summary(outcomes))
    return int(any(outcome.verdict != "ok" for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())

"""Remove or weaken each of numkv's checks in turn, and see a test fail. It exits with 1 if a mutant survives.

One pass over the tests that expect an error notes which mutants each would have felt. Every mutant then meets the
quickest of those tests, in a forked child with limits on time and memory.
"""

import argparse
import collections
import faulthandler
import gc
import inspect
import itertools
import json
import multiprocessing
import os
import re
import resource
import signal
import sys
import tempfile
import time
from pathlib import Path

import hypothesis
import pytest
import switchboard
from _pytest.runner import runtestprotocol
from switchboard import MUTANTS, REDUNDANT

TESTS = Path(__file__).parent.parent
_EXPECTS_AN_ERROR = re.compile(r"raises|refus|Error")
_LEAVES_THE_PROCESS = re.compile(r"subprocess|processes\.|\b(run|start)\(\s*(f?\"\"\"|code)")
_CPU_REPLAY_TESTS = re.compile(r"test_declines|cpu/test_replay.py::(?!test_each_layer|test_several)")
_REPLAY_TESTS = re.compile(rf"{_CPU_REPLAY_TESTS.pattern}|cuda/test_replay.py|has_moved|blocks_move")
_TESTS_TRIED, _SECONDS_TRIED = 80, 15  # for one mutant
_CPU_SECONDS, _MORE_BYTES = 40, 2**31  # for one child


def _may_catch(item):
    source = inspect.getsource(item.function)
    return _REPLAY_TESTS.search(item.nodeid) or (
        _EXPECTS_AN_ERROR.search(source) and not _LEAVES_THE_PROCESS.search(source)
    )


def _passes(item):
    return not any(report.failed for report in runtestprotocol(item, log=False))


def _in_child(mutant, items):
    """Run tests until one fails. Return it and how it failed, or None."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        status = 2
        try:
            faulthandler.disable()
            mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (mapped + _MORE_BYTES,) * 2)
            resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS + 1))
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.alarm(20 * _CPU_SECONDS)
            if mutant:
                switchboard.activate(mutant)
            status = int(not all(os.write(writer, b".") and _passes(item) for item in items))
        finally:
            os._exit(status)
    os.close(writer)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with open(reader, "rb") as progress:
        begun = len(progress.read())
    if not begun:
        raise RuntimeError(f"{mutant} could not be applied")
    return (items[begun - 1], signal.Signals(-status).name if status < 0 else "failed") if status else None


def _side_by_side(jobs, work, parts):
    """Share `parts` among `jobs` forked processes, each of which takes the next part when it is free."""
    taken = multiprocessing.Value("i")

    def job():
        while True:
            with taken.get_lock():
                at = taken.value
                taken.value += 1
            if at >= len(parts):
                return
            print(f"\r{work.__name__.strip('_')} {at + 1} of {len(parts)}   ", end="", file=sys.__stderr__, flush=True)
            work(parts[at])

    processes = [multiprocessing.get_context("fork").Process(target=job) for _ in range(jobs)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if statuses := [process.exitcode for process in processes if process.exitcode]:
        raise RuntimeError(f"a job ended with status {statuses[0]}")


class Notes:
    """What is known so far, as lines of JSON to which every job appends.

    `tests` has each test's seconds and the mutants that it felt; `caught`, how each mutant was caught and by what.
    """

    def __init__(self, path):
        self._path, self.tests, self.caught = path, {}, {}
        path.touch()
        self.read()

    def read(self):
        for table, key, *values in map(json.loads, self._path.read_text().splitlines()):
            getattr(self, table)[key] = values

    def add(self, table, key, *values):
        with self._path.open("ab", buffering=0) as file:
            file.write(f"{json.dumps([table, key, *values])}\n".encode())


class Hunt:
    """A pytest plugin."""

    def __init__(self, names, notes, jobs):
        self._names, self._notes, self._jobs = names, notes, jobs
        self._feeling, self._warm, self._sound = collections.defaultdict(list), set(), {}

    def pytest_runtestloop(self, session):
        if session.testsfailed:
            raise session.Interrupted("the tests could not be collected")
        session.config._tmp_path_factory.getbasetemp()  # Or each fork would make it anew.
        items, tests = list(filter(_may_catch, session.items)), self._notes.tests
        new = itertools.groupby((item for item in items if item.nodeid not in tests), lambda item: item.function)
        _side_by_side(self._jobs, self._survey, [list(cases) for _, cases in new])
        self._notes.read()
        compiled = [name for name, mutant in MUTANTS.items() if mutant.kind == "compiled"]
        for item in sorted((item for item in items if item.nodeid in tests), key=lambda item: tests[item.nodeid][0]):
            for name in tests[item.nodeid][1] + compiled * bool(_CPU_REPLAY_TESTS.search(item.nodeid)):
                if name in MUTANTS and (MUTANTS[name].kind != "replay" or _REPLAY_TESTS.search(item.nodeid)):
                    self._feeling[name].append(item)
        _side_by_side(self._jobs, self._hunt, [name for name in self._names if name not in self._notes.caught])
        self._notes.read()
        return True

    def _survey(self, items):
        for item in items:
            switchboard.noticed.clear()
            started = time.process_time()
            if _passes(item):
                self._notes.add("tests", item.nodeid, time.process_time() - started, sorted(switchboard.noticed))
            else:
                print(f"\nfails without a mutant: {item.nodeid}", file=sys.__stderr__)

    def _hunt(self, name):
        """The quickest case of each test function goes first."""
        items, tests, ranks, seen = self._feeling[name], self._notes.tests, {}, collections.Counter()
        for item in items:
            seen[item.function] += 1
            ranks[item] = seen[item.function]
        chosen, seconds = [], 0.0
        for item in sorted(items, key=ranks.get)[:_TESTS_TRIED]:
            if not chosen or seconds + tests[item.nodeid][0] < _SECONDS_TRIED:
                chosen.append(item)
                seconds += tests[item.nodeid][0]
        if chosen and chosen[0].function not in self._warm:  # Or every child would load its kernels.
            self._warm.add(chosen[0].function)
            _passes(chosen[0])
        gc.freeze()  # A collection in the child would copy every page.
        while chosen and (failure := _in_child(name, chosen)):
            item, how = failure
            if self._is_sound(item):
                self._notes.add("caught", name, how, item.nodeid)
                return
            chosen = chosen[chosen.index(item) + 1 :]

    def _is_sound(self, item):
        """Whether it passes in a child without a mutant, so that its failure means something."""
        if item not in self._sound:
            self._sound[item] = not _in_child(None, [item])
        return self._sound[item]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tests", nargs="*", default=[str(TESTS)], help="test files (default: all)")
    parser.add_argument("--only", default="", metavar="REGEX", help="the mutants whose names match")
    parser.add_argument("--notes", type=Path, metavar="FILE", help="resume from this file, and keep it up to date")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="(default: one for each core)")
    parser.add_argument("--list", action="store_true", help="print the mutants' names and stop")
    options = parser.parse_args()
    names = [name for name in MUTANTS if re.search(options.only, name)]
    if options.list:
        print(*names, sep="\n")
        return 0

    switchboard.install()
    hypothesis.settings.register_profile("no shrinking", phases=["explicit", "generate"])
    hypothesis.settings.load_profile("no shrinking")
    hunted = [name for name in names if name not in REDUNDANT]
    flags = ["-qq", "--tb=no", "--capture=sys", "--assert=plain", "-p", "no:cacheprovider", "-m", "not model"]
    with tempfile.TemporaryDirectory() as folder:
        notes = Notes(options.notes or Path(folder, "notes"))
        flags += ["--basetemp", f"{folder}/tests"]
        if status := pytest.main([*options.tests, *flags], plugins=[Hunt(hunted, notes, options.jobs)]):
            return status

    survivors = [name for name in hunted if name not in notes.caught]
    print("", *(f"survived: {name}" for name in survivors), *switchboard.outdated(), sep="\n")
    ways = collections.Counter(notes.caught[name][0] for name in hunted if name in notes.caught)
    print(
        f"{len(names)} mutants: {ways.total()} caught {dict(ways)},",
        f"{len(names) - len(hunted)} redundant, {len(survivors)} survived",
    )
    return int(bool(survivors))


if __name__ == "__main__":
    sys.exit(main())

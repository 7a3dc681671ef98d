"""Remove or weaken each of numkv's checks in turn, and see a test fail. It exits with 1 if a mutant survives.

One pass over the tests that expect an error notes which mutants each would have felt. Every mutant then meets the
quickest of those tests, in a forked child with limits on time and memory.
"""

import argparse
import collections
import faulthandler
import gc
import inspect
import json
import os
import re
import resource
import signal
import sys
import time
import tomllib
from pathlib import Path

import hypothesis
import pytest
import switchboard
from _pytest.runner import runtestprotocol
from switchboard import MUTANTS

TESTS = Path(__file__).parent.parent
_EXPECTS_AN_ERROR = re.compile(r"raises|refus|Error")
_LEAVES_THE_PROCESS = re.compile(r"subprocess|processes\.|\b(run|start)\(\s*(f?\"\"\"|code)")
_REPLAY_TESTS = re.compile(r".*(test_declines|cpu/test_replay.py::(?!test_each_layer|test_several))")
_TESTS_TRIED, _SECONDS_TRIED = 80, 15  # for one mutant
_CPU_SECONDS, _MORE_BYTES = 40, 2**31  # for one child


def _may_catch(item):
    source = inspect.getsource(item.function)
    return _REPLAY_TESTS.match(item.nodeid) or (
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


class Hunt:
    """A pytest plugin. `tests` has each test's seconds and the mutants that it felt; `caught`, what caught each."""

    def __init__(self, names, notes):
        self.names, self._notes = names, notes
        self.tests, self.caught = json.loads(notes.read_text()) if notes and notes.exists() else ({}, {})
        self._warm, self._sound = set(), {}

    def pytest_runtestloop(self, session):
        if session.testsfailed:
            raise session.Interrupted("the tests could not be collected")
        items = list(filter(_may_catch, session.items))
        self._survey([item for item in items if item.nodeid not in self.tests])
        items = [item for item in items if item.nodeid in self.tests]
        items.sort(key=lambda item: self.tests[item.nodeid][0])
        feeling = collections.defaultdict(list)
        for item in items:
            for name in self.tests[item.nodeid][1]:
                feeling[name].append(item)
        replays = [item for item in items if _REPLAY_TESTS.match(item.nodeid)]
        for done, name in enumerate(self.names):
            if name not in self.caught:
                self._hunt(name, replays if MUTANTS[name].kind in ("replay", "compiled") else feeling[name])
                self._progress("mutant", done, len(self.names))
        self._save()
        return True

    def _survey(self, items):
        for done, item in enumerate(items):
            switchboard.noticed.clear()
            started = time.process_time()
            self._warm.add(item.function)
            if _passes(item):
                self.tests[item.nodeid] = time.process_time() - started, sorted(switchboard.noticed)
            else:
                print(f"\nfails without a mutant: {item.nodeid}", file=sys.__stderr__)
            self._progress("test", done, len(items))
        self._save()

    def _hunt(self, name, items):
        """The quickest case of each test function goes first."""
        ranks, seen = {}, collections.Counter()
        for item in items:
            seen[item.function] += 1
            ranks[item] = seen[item.function]
        chosen, seconds = [], 0.0
        for item in sorted(items, key=ranks.get)[:_TESTS_TRIED]:
            if not chosen or seconds + self.tests[item.nodeid][0] < _SECONDS_TRIED:
                chosen.append(item)
                seconds += self.tests[item.nodeid][0]
        if chosen and chosen[0].function not in self._warm:  # After resuming, or every child would load kernels.
            self._warm.add(chosen[0].function)
            _passes(chosen[0])
        gc.freeze()  # A collection in the child would copy every page.
        while chosen and (failure := _in_child(name, chosen)):
            item, how = failure
            if self._is_sound(item):
                self.caught[name] = how, item.nodeid
                return
            chosen = chosen[chosen.index(item) + 1 :]

    def _is_sound(self, item):
        """Whether it passes in a child without a mutant, so that its failure means something."""
        if item not in self._sound:
            self._sound[item] = not _in_child(None, [item])
        return self._sound[item]

    def _progress(self, what, done, count):
        if done % 50 == 0:
            print(f"\r{what} {done} of {count}   ", end="", file=sys.__stderr__, flush=True)
            self._save()

    def _save(self):
        if self._notes:
            self._notes.write_text(json.dumps([self.tests, self.caught]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tests", nargs="*", default=[str(TESTS)], help="test files (default: all)")
    parser.add_argument("--only", default="", metavar="REGEX", help="the mutants whose names match")
    parser.add_argument("--notes", type=Path, metavar="FILE", help="resume from this file, and keep it up to date")
    parser.add_argument("--list", action="store_true", help="print the mutants' names and stop")
    options = parser.parse_args()
    names = [name for name in MUTANTS if re.search(options.only, name)]
    if options.list:
        print(*names, sep="\n")
        return 0

    groups = tomllib.loads(Path(__file__).with_name("redundant.toml").read_text())
    redundant = {name for group in groups.get("redundant", []) for name in group["mutants"]}
    switchboard.install()
    hypothesis.settings.register_profile("no shrinking", phases=["explicit", "generate"])
    hypothesis.settings.load_profile("no shrinking")
    hunt = Hunt([name for name in names if name not in redundant], options.notes)
    flags = ["-qq", "--tb=no", "--capture=sys", "--assert=plain", "-p", "no:cacheprovider", "-m", "not model"]
    if status := pytest.main([*options.tests, *flags], plugins=[hunt]):
        return status

    survivors = [name for name in hunt.names if name not in hunt.caught]
    for label, some in ("survived", survivors), ("no such mutant", sorted(redundant - set(MUTANTS))):
        print(*(f"{label}: {name}" for name in some), sep="\n")
    ways = collections.Counter(hunt.caught[name][0] for name in hunt.names if name in hunt.caught)
    print(
        f"{len(names)} mutants: {ways.total()} caught {dict(ways)},",
        f"{len(names) - len(hunt.names)} redundant, {len(survivors)} survived",
    )
    return int(bool(survivors))


if __name__ == "__main__":
    sys.exit(main())

"""Run the kernels' tests with every load and store checked, then their properties on new seeds until time is up.

Rounds take turns at forcing what small cases seldom reach: threads, and streaming stores. With --files it fuzzes the
reader of saved sequences instead. A failure names its seed, which `--seed N --rounds 1` repeats.
"""

import argparse
import collections
import functools
import itertools
import os
import sys
import time
from pathlib import Path

import hypothesis
import pytest
from _pytest.runner import runtestprotocol

HERE = Path(__file__).parent
KERNELS = "write blocks formats rope merge transform attention mass integers replay kernel_edges tiles heads rounded"
USERS = "dynamic policies onnx onnx_group_query paddle compaction rounding eviction serving everything"
# What the checker's own bookkeeping would upset: tests of memory use, lifetimes, gigabytes and carried replays.
_UNSUITED = "not (builds_no_score_matrix or kept_alive or 2_to_the_31 or needs_memory or checked_once)"


class Campaign:
    """A pytest plugin."""

    def __init__(self, seeds, seconds, prepare):
        self._seeds, self._seconds, self._prepare = seeds, seconds, prepare
        self._seed, self._given = hypothesis.seed, hypothesis.given
        self.counts = collections.Counter()

    def pytest_configure(self):
        def given(*strategies, **named):
            return lambda test: self._given(*strategies, **named)(self._counted(test))

        hypothesis.given = given

    def _counted(self, test):
        @functools.wraps(test)
        def counted(*args, **options):
            self.counts["examples"] += 1
            return test(*args, **options)

        return counted

    def pytest_runtestloop(self, session):
        if session.testsfailed:
            raise session.Interrupted("the tests could not be collected")
        items, stop = session.items, time.process_time() + self._seconds
        for seed in self._seeds:
            hypothesis.seed = lambda own, seed=seed: self._seed(own + (seed << 32))
            self._prepare(seed)
            for item in items:
                if hypothesis.is_hypothesis_test(item.function):
                    self._seed(seed)(item.function)
                for report in runtestprotocol(item, log=False):
                    if report.failed:
                        self.counts["failures"] += 1
                        print(f"FAILED with seed {seed}: {item.nodeid}\n{report.longreprtext}", file=sys.__stdout__)
                self.counts["tests"] += 1
            self.counts["rounds"] += 1
            print(f"seed {seed}: {dict(self.counts)}, {time.process_time():.0f} s", file=sys.__stdout__, flush=True)
            items = list(filter(_is_property, items))
            if time.process_time() > stop:
                break
        return True


def _is_property(item):
    drawing = getattr(item.function, "__wrapped__", item.function)
    return hypothesis.is_hypothesis_test(item.function) or "draw" in drawing.__code__.co_varnames


def _check_bounds(lanes):
    """Return what prepares a round."""
    os.environ["NUMBA_CACHE_DIR"] = str(HERE.parents[1] / "build" / "checked-kernels")
    if lanes:  # Before any kernel module reads it.
        from numkv.cpu.compiler import target

        target.LANES, target.INSTRUCTION_SET = lanes, {4: "NEON sdot", 8: "AVX2", 16: "AVX-512 BF16"}[lanes]
    import bounds

    from numkv.cpu.attention import plan
    from numkv.cpu.kernels import transfer
    from numkv.cpu.runtime import thread_pool

    bounds.install()
    parallel, streamed = thread_pool.PARALLEL_NANOSECONDS, transfer._STREAMED_BYTES

    def prepare(seed):
        transfer._STREAMED_BYTES = 0 if seed % 2 else streamed
        thread_pool.PARALLEL_NANOSECONDS = plan.PARALLEL_NANOSECONDS = 1 if seed % 3 == 2 else parallel

    return prepare


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, help="of processor time (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=1, help="of the first round (default: %(default)s)")
    parser.add_argument("--rounds", type=int, help="at most")
    parser.add_argument("--lanes", type=int, choices=[4, 8, 16], help="of a vector (default: this processor's)")
    parser.add_argument("--files", action="store_true", help="fuzz the reader of saved sequences")
    parser.add_argument("-k", default="test", metavar="EXPRESSION", help="choose tests, as pytest does")
    options = parser.parse_args()
    if options.files:
        prepare, files = (
            lambda seed: None,
            [HERE.parent / f"sequences/test_{name}.py" for name in ("files", "rounded_files")],
        )
    else:
        prepare, files = _check_bounds(options.lanes), [HERE / "planted.py"]
        files += [path for name in f"{KERNELS} {USERS}".split() for path in HERE.parent.glob(f"*/test_{name}.py")]
        files = [path for path in files if path.parent.name != "cuda"]
    seeds = itertools.islice(itertools.count(options.seed), options.rounds)
    campaign = Campaign(seeds, 60 * options.minutes, prepare)
    flags = ["-qq", "--tb=short", "-p", "no:cacheprovider", "--disable-warnings", "-m", "not cuda and not model"]
    status = pytest.main([*map(str, files), *flags, "-k", f"({options.k}) and {_UNSUITED}"], plugins=[campaign])
    if not options.files:
        bounds = sys.modules["bounds"]
        print(f"{bounds.table[bounds.CHECKED]:,} accesses checked")
    return status or int(bool(campaign.counts["failures"]))


if __name__ == "__main__":
    sys.exit(main())

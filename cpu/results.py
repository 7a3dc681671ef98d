"""A row's outcome and verdict, and the JSON file of a race."""

import dataclasses
import datetime
import importlib.metadata
import json
import os
import platform
import statistics
from pathlib import Path
from typing import Any

from rows import FORMATS, NEAR_LIMIT, PEER_TOLERANCE, THREADS
from worker import median_ratio


@dataclasses.dataclass(frozen=True)
class Timing:
    label: str
    error: float
    seconds: list[float]  # in each round

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


@dataclasses.dataclass(frozen=True)
class Outcome:
    """`notes` tell of every peer that was left out or stood in for. `float16` is numkv's own, in a quantised row."""

    work: str
    dtype: str
    target: float
    ours: Timing
    limit: Timing
    peers: list[Timing]
    notes: list[str]
    float16: Timing | None = None

    @property
    def fastest(self) -> Timing | None:
        correct = [peer for peer in self.peers if peer.error < PEER_TOLERANCE]
        return min(correct, key=lambda peer: peer.median, default=None)

    @property
    def ratio(self) -> float:
        """The fastest peer's time over numkv's: above 1, numkv wins."""
        return median_ratio(self.fastest.seconds, self.ours.seconds) if self.fastest else float("nan")

    @property
    def over_float16(self) -> float | None:
        return self.float16 and median_ratio(self.float16.seconds, self.ours.seconds)

    @property
    def share_of_limit(self) -> float:
        return median_ratio(self.limit.seconds, self.ours.seconds)

    @property
    def verdict(self) -> str:
        if not self.ours.error <= FORMATS[self.dtype].tolerance:
            return "WRONG"
        if self.fastest is None:
            return "no peer"
        return "ok" if self.ratio >= self.target or (self.ratio >= 1 and self.share_of_limit >= NEAR_LIMIT) else "short"

    def __str__(self) -> str:
        peer = f"{self.fastest.label:18} {self.fastest.median * 1e3:9.4f} ms" if self.fastest else f"{'none':31}"
        line = (
            f"{self.work} {self.dtype:6} {self.ours.median * 1e3:9.4f} ms | {peer} | {self.ratio:5.2f}x, "
            f"target {self.target} | {self.share_of_limit:4.0%} of limit | error {self.ours.error:.0e} | {self.verdict}"
        )
        line += f" | {self.over_float16:.2f}x numkv's float16" if self.float16 else ""
        return "\n".join([line, *(f"         {note}" for note in self.notes)])


def summary(outcomes: list[Outcome]) -> str:
    held = sum(outcome.verdict == "ok" for outcome in outcomes)
    ratios = [outcome.ratio for outcome in outcomes if outcome.fastest]
    mean = f"; geometric mean {statistics.geometric_mean(ratios):.2f}x" if ratios else ""
    return f"{held} of {len(outcomes)} rows on target{mean}"


def _linux_processor() -> dict[str, str]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().partition("\n\n")[0].splitlines() if cpuinfo.exists() else []
    return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}


def describe_machine() -> dict[str, Any]:
    processor = _linux_processor()
    wanted = ("avx2", "avx512f", "avx512_bf16", "avx512_vnni", "amx_bf16", "asimd", "sve")
    flags = processor.get("flags", processor.get("Features", "")).split()
    return {
        "processor": processor.get("model name") or platform.processor() or platform.machine(),
        "extensions": [flag for flag in wanted if flag in flags],
        "cores": os.cpu_count(),
        "threads": THREADS,
        "system": f"{platform.system()} {platform.machine()}",
    }


def save(path: Path, outcomes: list[Outcome], versions: dict[str, str], command: str) -> None:
    compilers = {name: importlib.metadata.version(name) for name in ("numba", "llvmlite")}
    rows = [{**dataclasses.asdict(each), "verdict": each.verdict} for each in outcomes]
    race = {
        "command": command,
        "date": datetime.date.today().isoformat(),
        "machine": describe_machine(),
        "versions": {"Python": platform.python_version(), **compilers, **versions},
        "rows": rows,
    }
    path.write_text(json.dumps(race, indent=1) + "\n")


def load(path: Path) -> tuple[dict[str, Any], list[Outcome]]:
    """The whole file, and its rows."""
    race = json.loads(path.read_text())

    def outcome(row: dict[str, Any]) -> Outcome:
        ours, limit, *peers = (Timing(**each) for each in (row["ours"], row["limit"], *row["peers"]))
        float16 = row["float16"] and Timing(**row["float16"])
        return Outcome(row["work"], row["dtype"], row["target"], ours, limit, peers, row["notes"], float16)

    return race, [outcome(row) for row in race["rows"]]

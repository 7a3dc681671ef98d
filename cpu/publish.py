"""Print a race's results as Markdown, every row included, and draw them."""

import argparse
import statistics
from pathlib import Path
from typing import Any

from results import Outcome, load
from rows import FORMATS, WORK

_FASTER, _SLOWER = "#1b7f5c", "#c8553d"
# The peer's time is left out: a speed-up is a median of ratios, which the quotient of two medians would not match.
_COLUMNS = "row", "work", "cache", "numkv's time", "fastest peer", "speed-up", "of the baseline", "over float16"


def _duration(seconds: float) -> str:
    value, unit = (seconds * 1e6, "µs") if seconds < 1e-3 else (seconds * 1e3, "ms")
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def _is_wrong(outcome: Outcome) -> bool:
    return outcome.verdict == "WRONG"


def _speed_up(outcome: Outcome) -> str:
    return "WRONG RESULT" if _is_wrong(outcome) else f"{outcome.ratio:.2f}" if outcome.fastest else ""


def _summary(outcomes: list[Outcome]) -> str:
    ratios = [outcome.ratio for outcome in outcomes if outcome.fastest and not _is_wrong(outcome)]
    mean = f", and the geometric mean of its speed-ups is {statistics.geometric_mean(ratios):.2f}" if ratios else ""
    return f"numkv is faster in {sum(ratio > 1 for ratio in ratios)} of {len(outcomes)} rows{mean}"


def _machine(race: dict[str, Any]) -> str:
    machine = race["machine"]
    return f"{machine['threads']} threads of {machine['processor']} ({', '.join(machine['extensions'])})"


def markdown(race: dict[str, Any], outcomes: list[Outcome]) -> str:
    lines = [f"| {' | '.join(_COLUMNS)} |", "|---|---|---|---:|---|---:|---:|---:|"]
    notes: dict[str, list[str]] = {}
    previous = None
    for outcome in outcomes:
        peer = outcome.fastest
        cells = ["", ""] if outcome.work == previous else [outcome.work, WORK[outcome.work].title]
        cells += [FORMATS[outcome.dtype].name, _duration(outcome.ours.median)]
        cells += [peer.label if peer else "none", _speed_up(outcome), f"{outcome.share_of_limit:.0%}"]
        cells += [f"{outcome.over_float16:.2f}" if outcome.float16 else ""]
        lines.append(f"| {' | '.join(cells)} |")
        previous = outcome.work
        for note in outcome.notes:
            notes.setdefault(note, []).append(f"{outcome.work} {FORMATS[outcome.dtype].name}")
    versions = ", ".join(f"{name} {version}" for name, version in race["versions"].items() if name != "limit")
    lines += ["", f"{_summary(outcomes)}. On {_machine(race)}, with {versions}.", ""]
    return "\n".join(lines + [f"- {', '.join(rows)}: {note}" for note, rows in notes.items()])


def _draw_panel(axes: Any, outcomes: list[Outcome], height: float, reach: float) -> None:
    y, previous, ticks = 0.0, None, []
    for outcome in outcomes:
        if outcome.work != previous:
            y += 1.4
            title = f"{outcome.work}  {WORK[outcome.work].title}"
            axes.text(0.02, y - 0.9, title, weight="bold", va="center", bbox={"color": "white", "pad": 1}, zorder=3)
        ticks.append(y)
        if outcome.fastest:
            axes.barh(y, outcome.ratio, 0.76, color=_SLOWER if outcome.ratio < 1 or _is_wrong(outcome) else _FASTER)
            label = f"{_speed_up(outcome)}  {outcome.fastest.label}"
            axes.text(max(outcome.ratio, 1) + 0.05, y, label, va="center", fontsize=8.5)
        y, previous = y + 1, outcome.work
    axes.axvline(1, color="grey", linewidth=0.8, linestyle="--")
    axes.set_yticks(ticks, [FORMATS[outcome.dtype].name.removesuffix("_e4m3fn") for outcome in outcomes])
    axes.set(xlim=(0, reach), ylim=(height, 0), xlabel="times the fastest peer's speed")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)


def draw(race: dict[str, Any], outcomes: list[Outcome], path: Path) -> None:
    from matplotlib.figure import Figure

    decode = [outcome for outcome in outcomes if WORK[outcome.work].phase == "decode"]
    rest = sorted((outcome for outcome in outcomes if outcome not in decode), key=lambda outcome: outcome.work)
    panels = [panel for panel in (decode, rest) if panel]
    height = max(len(panel) + 1.4 * len({outcome.work for outcome in panel}) for panel in panels)
    reach = 1.45 * max([1, *(each.ratio for each in outcomes if each.fastest)])
    figure = Figure((12, 1.6 + 0.21 * height), layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        _draw_panel(axes, panel, height, reach)
    figure.suptitle(f"numkv against the fastest peer of each row, on {_machine(race)}")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="written by race.py --json")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="a .png or .svg")
    options = parser.parse_args()
    try:
        race, outcomes = load(options.results)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot read a race from {options.results}: {error!r}")
    print(markdown(race, outcomes))
    if options.chart:
        draw(race, outcomes, options.chart)


if __name__ == "__main__":
    main()

"""Print a race's results as Markdown, every row included, and draw them."""

import argparse
from pathlib import Path
from typing import Any

from results import Outcome, load, summary
from rows import FORMATS, WORK

_WON, _SHORT, _LOST = "#1b7f5c", "#8fc7b1", "#c8553d"
_COLUMNS = "row", "work", "cache", "numkv", "fastest peer", "its time", "ratio", "target", "of limit", "verdict"


def _duration(seconds: float) -> str:
    value, unit = (seconds * 1e6, "µs") if seconds < 1e-3 else (seconds * 1e3, "ms")
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def _verdict(outcome: Outcome) -> str:
    if outcome.verdict == "ok":
        return "on target" if outcome.ratio >= outcome.target else "at the limit"
    return "lost" if outcome.verdict == "short" and outcome.ratio < 1 else outcome.verdict


def _machine(race: dict[str, Any]) -> str:
    machine = race["machine"]
    return f"{machine['threads']} threads of {machine['processor']} ({', '.join(machine['extensions'])})"


def markdown(race: dict[str, Any], outcomes: list[Outcome]) -> str:
    lines = [f"| {' | '.join(_COLUMNS)} |", "|---|---|---|---:|---|---:|---:|---:|---:|---|"]
    notes: dict[str, list[str]] = {}
    previous = None
    for outcome in outcomes:
        peer = outcome.fastest
        cells = ["", ""] if outcome.work == previous else [outcome.work, WORK[outcome.work].title]
        cells += [FORMATS[outcome.dtype].name, _duration(outcome.ours.median)]
        cells += [peer.label, _duration(peer.median), f"{outcome.ratio:.2f}"] if peer else ["none", "", ""]
        cells += [str(outcome.target), f"{outcome.share_of_limit:.0%}", _verdict(outcome)]
        lines.append(f"| {' | '.join(cells)} |")
        previous = outcome.work
        for note in outcome.notes:
            notes.setdefault(note, []).append(f"{outcome.work} {FORMATS[outcome.dtype].name}")
    versions = ", ".join(f"{name} {version}" for name, version in race["versions"].items() if name != "limit")
    lines += ["", f"{summary(outcomes)}. On {_machine(race)}, with {versions}.", ""]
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
            wrong = outcome.verdict == "WRONG"
            colour = _LOST if outcome.ratio < 1 or wrong else _WON if outcome.verdict == "ok" else _SHORT
            axes.barh(y, outcome.ratio, 0.76, color=colour)
            axes.plot([outcome.target] * 2, [y - 0.38, y + 0.38], color="black", linewidth=1.4)
            label = f"{outcome.ratio:.2f}  {outcome.fastest.label}" + (", WRONG RESULT" if wrong else "")
            axes.text(max(outcome.ratio, outcome.target, 1) + 0.05, y, label, va="center", fontsize=8.5)
        y, previous = y + 1, outcome.work
    axes.axvline(1, color="grey", linewidth=0.8, linestyle="--")
    axes.set_yticks(ticks, [FORMATS[outcome.dtype].name.partition("_")[0] for outcome in outcomes])
    axes.set(xlim=(0, reach), ylim=(height, 0), xlabel="times the fastest peer's speed")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)


def draw(race: dict[str, Any], outcomes: list[Outcome], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    decode = [outcome for outcome in outcomes if WORK[outcome.work].phase == "decode"]
    rest = sorted((outcome for outcome in outcomes if outcome not in decode), key=lambda outcome: outcome.work)
    panels = [panel for panel in (decode, rest) if panel]
    height = max(len(panel) + 1.4 * len({outcome.work for outcome in panel}) for panel in panels)
    reach = 1.45 * max(max(each.target, each.ratio if each.fastest else 0, 1) for each in outcomes)
    figure = Figure((12, 1.6 + 0.21 * height), layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        _draw_panel(axes, panel, height, reach)
    figure.suptitle(f"numkv against the fastest peer of each row, on {_machine(race)}")
    meanings = {_WON: "on target, or at the machine's limit", _SHORT: "faster, short of target", _LOST: "slower"}
    legend: list[Any] = [Patch(color=colour, label=label) for colour, label in meanings.items()]
    legend.append(Line2D([], [], color="black", marker="|", markersize=10, linestyle="", label="target"))
    figure.legend(handles=legend, loc="outside lower center", ncols=4, frameon=False)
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

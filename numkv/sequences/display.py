"""A cache's use of its blocks, as numbers, as text and as a map for notebooks."""

import collections
import html
import itertools
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from numkv.paged.cache import PagedCache
from numkv.sequences.blocks.record import Record
from numkv.sequences.blocks.size_class import NO_BLOCKS
from numkv.sequences.manager import Manager

_LISTED_SEQUENCES = 12
_MAPPED_BLOCKS = 1024
_SEQUENCE_COLOURS = "#2a7ab9", "#e8863a", "#2f9e7a", "#c8452f", "#d873b5", "#8c6142", "#a9ab2d", "#3cbfd0"
_KIND_COLOURS = {"shared": "#5b3a94", "reserved": "#f2c230", "cached": "#8a8f98", "empty": "#8a8f9830"}


@dataclass(frozen=True)
class Stats:
    """Blocks are counted in the pool's units."""

    num_blocks: int
    used_blocks: int  # held by sequences or by the open step
    shared_blocks: int  # used by more than one sequence
    free_blocks: int
    cached_blocks: int  # free, but still found as prefixes
    evicted_blocks: int  # cached ones that were reused, so far
    sequences: int
    held_tokens: int  # summed over the sequences, so a shared token counts for each
    prompt_tokens: int  # given to `add`, so far
    hit_tokens: int  # of those, found in the cache
    hit_rate: float
    stored_hit_tokens: int = 0  # of the hit tokens, those that the pool alone would have missed


def stats_of(manager: Manager) -> Stats:
    pool = manager.pool
    total = pool.capacity // pool.unit
    return Stats(
        num_blocks=total,
        used_blocks=total - pool.free_units,
        shared_blocks=pool.units(pool.grains([each.shared for each in pool.classes])),
        free_blocks=pool.free_units,
        cached_blocks=pool.grains([len(each.cached) for each in pool.classes]) // pool.unit,
        evicted_blocks=pool.units(pool.grains([each.evicted for each in pool.classes])),
        sequences=len(manager.records),
        held_tokens=sum(record.most_held for record in manager.records.values()),
        prompt_tokens=manager.prompt_tokens,
        hit_tokens=manager.hit_tokens,
        hit_rate=manager.hit_tokens / max(manager.prompt_tokens, 1),
        stored_hit_tokens=manager.stored_hit_tokens,
    )


def _counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def _heads(cache: PagedCache, window: int | None) -> str:
    formats = "/".join(map(str, cache.dtype)) if isinstance(cache.dtype, tuple) else cache.dtype
    values = f" ({'latent ' * cache.latent}values of {cache.value_dim})"
    values *= cache.latent or cache.value_dim != cache.head_dim
    shape = f"{_counted(cache.num_kv_heads, 'KV head')} of {cache.head_dim}{values}, {formats}"
    return shape if window is None else f"{shape}, a window of {window:,}"


def _overview(manager: Manager) -> list[str]:
    stats, layout, memory = stats_of(manager), manager.layout, manager.memory
    kinds = collections.Counter(
        _heads(each.rounded or each.exact, manager.routes[at][1].window) for at, each in memory.caches.items()
    )
    kinds["sharing keys"] = len(manager.routes) - len(memory.caches)
    if layout.state_starts:
        kinds[f"{layout.sizes[-1] / 2**20:,.1f} MiB of state in all"] = len(layout.state_starts)
    shapes = [f"{_counted(count, 'layer')}, {kind}" for kind, count in kinds.items() if count]
    size = f"{memory.nbytes / 2**20:,.1f} MiB on {memory.device}"
    unit = _counted(layout.block_size, "token") if layout.is_one_group else _counted(layout.unit, "byte")
    return [
        *([f"KVCache: {shapes[0]}, {size}"] if len(shapes) == 1 else [f"KVCache: {size}", *shapes]),
        f"{_counted(stats.num_blocks, 'block')} of {unit}: {stats.used_blocks:,} used "
        f"({stats.shared_blocks:,} shared), {stats.free_blocks:,} free ({stats.cached_blocks:,} cached)",
        f"{_counted(stats.sequences, 'sequence')}; "
        f"prefix hits: {stats.hit_rate:.0%} of {_counted(stats.prompt_tokens, 'prompt token')}",
    ]


def _blocks_of(manager: Manager, record: Record) -> list[np.ndarray]:
    """In each size class."""
    found: list[list[np.ndarray]] = [[NO_BLOCKS] for _ in manager.pool.classes]
    for group, holdings in zip(manager.groups, record.holdings, strict=True):
        for kind, blocks in itertools.chain.from_iterable(map(group.pager(holdings).split, holdings)):
            found[kind.number].append(blocks)
    found[-1].append(record.recurrence.blocks)
    return list(map(np.concatenate, found))


def _listed(manager: Manager) -> dict[Hashable, str]:
    lines = {}
    for seq, record in itertools.islice(manager.records.items(), _LISTED_SEQUENCES):
        held = f", {record.most_held:,} held" * (record.most_held < record.length)
        blocks = manager.pool.units(manager.pool.grains(list(map(len, _blocks_of(manager, record)))))
        lines[seq] = f"{seq!r}: {_counted(record.length, 'token')}{held} in {_counted(blocks, 'block')}"
    return lines


def _rest(count: int, shown: int, thing: str) -> list[str]:
    return [f"and {_counted(count - shown, f'more {thing}')}"] * (count > shown)


def summary(manager: Manager) -> str:
    sequences = [*_listed(manager).values(), *_rest(len(manager.records), _LISTED_SEQUENCES, "sequence")]
    return "\n  ".join([*_overview(manager), *(f"  {line}" for line in sequences)])


def _square(colour: str, title: str) -> str:
    style = f"display:inline-block;width:12px;height:12px;border-radius:2px;background:{colour}"
    return f'<span title="{html.escape(title)}" style="{style}"></span>'


def _contents(manager: Manager, number: int) -> str:
    layout = manager.layout
    if number == len(layout.kinds):
        return f"states of layers {list(layout.state_starts)}"
    group, is_page, is_rounded = layout.kinds[number]
    what = f"{'rounded ' * is_rounded}keys and values"
    return f"{what} of {'single heads in ' * is_page}layers {list(layout.groups[group].heads)}"


def _class_map(manager: Manager, number: int, classes: int, colours: dict[Hashable, str]) -> list[str]:
    """The first places of a size class's region; of one at the end of the memory, the last."""
    blocks, order = manager.pool.classes[number], manager.layout.order
    every = range(blocks.region.floor, blocks.region.ceiling)
    shown = (every[::-1] if number in order[1:][-1:] else every)[: _MAPPED_BLOCKS // classes]
    holders: dict[int, list[Hashable]] = {place: [] for place in shown}
    for seq, record in manager.records.items():
        for place in filter(holders.__contains__, blocks.places[_blocks_of(manager, record)[number]].tolist()):
            holders[place].append(seq)
    occupied = np.flatnonzero(np.isin(blocks.places, shown)).tolist()
    kinds = {blocks.places.item(block): "cached" if block in blocks.cached else "reserved" for block in occupied}
    squares = []
    for place, seqs in holders.items():
        kind = "shared" if seqs else kinds.get(place, "empty")
        colour = colours[seqs[0]] if len(seqs) == 1 else _KIND_COLOURS[kind]
        squares.append(_square(colour, f"block {place}: {', '.join(map(repr, seqs)) or kind}"))
    return [
        *[_contents(manager, number)] * (classes > 1),
        f'<div style="display:flex;flex-wrap:wrap;gap:2px;max-width:896px;margin:6px 0">{"".join(squares)}</div>',
        *_rest(len(every), len(shown), "block"),
    ]


def block_map(manager: Manager) -> str:
    """HTML with a square for each of the first blocks. Hovering over one names its holders."""
    colours = dict(zip(manager.records, itertools.cycle(_SEQUENCE_COLOURS)))
    title, *facts = map(html.escape, _overview(manager))
    shown = [each.number for each in manager.pool.classes if each.occupied or each.number not in manager.layout.pages]
    lines = [
        f"<b>{title}</b>",
        *facts,
        *(line for number in shown for line in _class_map(manager, number, len(shown), colours)),
        " &nbsp; ".join(f"{_square(colour, kind)} {kind}" for kind, colour in _KIND_COLOURS.items()),
        *(f"{_square(colours[seq], repr(seq))} {html.escape(line)}" for seq, line in _listed(manager).items()),
        *_rest(len(manager.records), _LISTED_SEQUENCES, "sequence"),
    ]
    return f"<div>{''.join(f'<div>{line}</div>' for line in lines)}</div>"

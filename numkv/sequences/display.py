"""A cache's use of its blocks, as numbers, as text and as a map for notebooks."""

import html
import itertools
from collections.abc import Hashable
from dataclasses import dataclass

from numkv.sequences.manager import Manager

_LISTED_SEQUENCES = 12
_MAPPED_BLOCKS = 1024
_SEQUENCE_COLOURS = "#2a7ab9", "#e8863a", "#2f9e7a", "#c8452f", "#d873b5", "#8c6142", "#a9ab2d", "#3cbfd0"
_KIND_COLOURS = {"shared": "#5b3a94", "reserved": "#f2c230", "cached": "#8a8f98", "empty": "#8a8f9830"}


@dataclass(frozen=True)
class Stats:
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


def stats_of(manager: Manager) -> Stats:
    pool = manager.pool
    return Stats(
        num_blocks=pool.size,
        used_blocks=len(pool.holders),
        shared_blocks=pool.shared,
        free_blocks=pool.available,
        cached_blocks=len(pool.cached),
        evicted_blocks=pool.evictions,
        sequences=len(manager.records),
        held_tokens=sum(record.held for record in manager.records.values()),
        prompt_tokens=manager.prompt_tokens,
        hit_tokens=manager.hit_tokens,
        hit_rate=manager.hit_tokens / max(manager.prompt_tokens, 1),
    )


def _counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def _overview(manager: Manager) -> list[str]:
    stats, caches = stats_of(manager), manager.layers.caches
    first = caches[0]
    formats = "/".join(map(str, first.dtype)) if isinstance(first.dtype, tuple) else first.dtype
    values = f" ({'latent ' * first.latent}values of {first.value_dim})"
    shape = f"{_counted(len(caches), 'layer')}, {_counted(first.num_kv_heads, 'KV head')} of {first.head_dim}"
    shape += values * (first.latent or first.value_dim != first.head_dim)
    window = "" if manager.window is None else f", a window of {manager.window:,}"
    return [
        f"KVCache: {shape}, {formats}{window}, {len(caches) * first.nbytes / 2**20:,.1f} MiB on {first.device}",
        f"{_counted(stats.num_blocks, 'block')} of {_counted(first.block_size, 'token')}: {stats.used_blocks:,} used "
        f"({stats.shared_blocks:,} shared), {stats.free_blocks:,} free ({stats.cached_blocks:,} cached)",
        f"{_counted(stats.sequences, 'sequence')}; "
        f"prefix hits: {stats.hit_rate:.0%} of {_counted(stats.prompt_tokens, 'prompt token')}",
    ]


def _listed(manager: Manager) -> dict[Hashable, str]:
    lines = {}
    for seq, record in itertools.islice(manager.records.items(), _LISTED_SEQUENCES):
        held = f", {record.held:,} held" * bool(record.dropped)
        lines[seq] = f"{seq!r}: {_counted(record.length, 'token')}{held} in {_counted(len(record.blocks), 'block')}"
    return lines


def _rest(count: int, shown: int, thing: str) -> list[str]:
    return [f"and {_counted(count - shown, f'more {thing}')}"] * (count > shown)


def summary(manager: Manager) -> str:
    sequences = [*_listed(manager).values(), *_rest(len(manager.records), _LISTED_SEQUENCES, "sequence")]
    return "\n  ".join([*_overview(manager), *(f"  {line}" for line in sequences)])


def _square(colour: str, title: str) -> str:
    style = f"display:inline-block;width:12px;height:12px;border-radius:2px;background:{colour}"
    return f'<span title="{html.escape(title)}" style="{style}"></span>'


def block_map(manager: Manager) -> str:
    """HTML with a square for each of the first blocks. Hovering over one names its holders."""
    pool, colours = manager.pool, dict(zip(manager.records, itertools.cycle(_SEQUENCE_COLOURS)))
    holders: list[list[Hashable]] = [[] for _ in range(min(pool.size, _MAPPED_BLOCKS))]
    for seq, record in manager.records.items():
        for block in record.blocks:
            if block < len(holders):
                holders[block].append(seq)
    squares = []
    for block, seqs in enumerate(holders):
        kind = "shared" if seqs else "reserved" if block in pool.holders else "empty"
        kind = "cached" if block in pool.cached else kind
        colour = colours[seqs[0]] if len(seqs) == 1 else _KIND_COLOURS[kind]
        squares.append(_square(colour, f"block {block}: {', '.join(map(repr, seqs)) or kind}"))
    title, *facts = map(html.escape, _overview(manager))
    lines = [
        f"<b>{title}</b>",
        *facts,
        f'<div style="display:flex;flex-wrap:wrap;gap:2px;max-width:896px;margin:6px 0">{"".join(squares)}</div>',
        *_rest(pool.size, _MAPPED_BLOCKS, "block"),
        " &nbsp; ".join(f"{_square(colour, kind)} {kind}" for kind, colour in _KIND_COLOURS.items()),
        *(f"{_square(colours[seq], repr(seq))} {html.escape(line)}" for seq, line in _listed(manager).items()),
        *_rest(len(manager.records), _LISTED_SEQUENCES, "sequence"),
    ]
    return f"<div>{''.join(f'<div>{line}</div>' for line in lines)}</div>"

"""A step's attention in one group of layers. Usually one batch serves it; otherwise it is split into runs."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from numkv.checks.arrays import arrays_among
from numkv.core.errors import InvalidArgumentError, OverlapError
from numkv.core.formats import FLOAT32, FLOAT_FORMATS, format_of
from numkv.core.operands import Array, Plane, Scoring
from numkv.ops.attention import _as_query, _results, attention_mass, paged_attention
from numkv.ops.checked import carry_over
from numkv.ops.scoring import check_scoring
from numkv.ops.write import _as_tokens
from numkv.paged.batch import Batch
from numkv.sequences.blocks.groups import Group
from numkv.sequences.manager import Manager
from numkv.sequences.reserving.allocation import Append
from numkv.sequences.reserving.reservation import Reservation
from numkv.sequences.steps.masks import own_part
from numkv.sequences.steps.run import Run, batch_of
from numkv.sequences.storage.tables import Table, read

_DEFAULT_SCORING = dict(attention_mass.__kwdefaults__ or {})


def plain_batch(reservation: Reservation, group: Group, queries: list[int]) -> Batch | None:
    """None unless every sequence has its new tokens, in a row, in blocks of the pool."""
    places, held, rounded = [], [], []
    for (seq, record, _, added, tree), by_group in zip(reservation.appends, reservation.holdings.values(), strict=True):
        holding, *others = by_group[group.number]
        if others or tree or record.turn or (reservation.staged and (seq, group) in reservation.staged):
            return None
        places.append(group.blocks.places(holding))
        held.append(record.length + added - holding.dropped)
        rounded.append(holding.rounded)
    return batch_of(places, held, rounded if group.is_rounded else None, queries, group.block_size)


def scoring_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: given for name, given in options.items() if name not in ("out", "return_lse")}


class Runs:
    def __init__(self, manager: Manager, reservation: Reservation, group: Group) -> None:
        def kind(append: Append) -> object:
            if append.tree or append.record.turn:
                return object()
            return len(append.record.holdings[group.number]) > 1, (append.seq, group) in reservation.staged

        self._manager, self._counts = manager, [each.added for each in reservation.appends]
        self._runs = [
            Run(manager, reservation, group, list(own)) for _, own in itertools.groupby(reservation.appends, kind)
        ]
        self._layers, self._is_prepared = group.layers, False
        self._members = [(run, number) for run in self._runs for number in range(len(run.appends))]

    def _each(self, counts: Sequence[int]) -> Iterator[tuple[Run, Sequence[int], slice]]:
        """Each run, with its sequences' numbers of queries, and where those are."""
        first = row = 0
        for run in self._runs:
            own = counts[first : (first := first + len(run.appends))]
            yield run, own, slice(row, row := row + sum(own))

    def tables(self, layer: int, number: int) -> list[Table]:
        """Those of the step's sequence of this number, once the layer is written."""
        run, within = self._members[number]
        return run.tables(layer, within)

    def write(self, layer: int, key: Any, value: Any) -> None:
        cache, tokens = self._manager.memory.caches[layer].exact, sum(self._counts)
        key = _as_tokens("key", key, cache, tokens, cache.head_dim)
        if not cache.latent:
            value = _as_tokens("value", value, cache, tokens, cache.value_dim)
        elif value is not None:
            raise OverlapError("value", "value must be None: a latent cache's values are its keys' leading channels")
        for run, _, rows in self._each(self._counts):
            run.write(layer, key[rows], None if value is None else value[rows])

    def _check_mask(self, layer: int) -> None:
        for run, within in self._members:
            if run.is_paged and len(set(held := [table.held for table in run.tables(layer, within)])) > 1:
                reason = f"the heads of {run.appends[within].seq!r} hold {held} tokens, which share no columns"
                raise InvalidArgumentError("mask", f"mask is given, but {reason}")

    def check(
        self, layer: int, query: Any, options: Mapping[str, Any], tokens: int | None = None
    ) -> tuple[Array, Scoring]:
        """The query, and the options that `attention_mass` takes too."""
        query = _as_query(
            query, self._manager.memory.caches[layer].exact, sum(self._counts) if tokens is None else tokens
        )
        format_of("query", query.dtype, FLOAT_FORMATS)
        if options.get("mask") is not None:
            self._check_mask(layer)
        return query, check_scoring(query, self._longest(layer), **{**_DEFAULT_SCORING, **options})

    def _longest(self, layer: int) -> int:
        return max((max(run.plan(layer).held) for run in self._runs), default=0)

    def attend(self, layer: int, query: Any, options: Mapping[str, Any], counts: Sequence[int] | None = None) -> Any:
        """`paged_attention`, by default with a query for each new token."""
        counts = self._counts if counts is None else counts
        if len(self._runs) == 1 and not (only := self._runs[0]).appends[0].tree and not only.rotation(layer):
            if options.get("mask") is not None:
                self._check_mask(layer)
            cache, batch = only.launch(layer, counts)
            result = paged_attention(query, cache, batch, **options)
            if only.is_paged and not only.is_staged and not self._is_prepared:
                self._is_prepared = True
                launches = [only.launch(each, counts) for each in self._layers if each != layer]
                carry_over(cache, batch, [other for own, other in launches if own is cache])
            return result
        query, scoring = self.check(layer, query, scoring_options(options), sum(counts))
        cache, out = self._manager.memory.caches[layer].exact, options.get("out")
        inputs = {"query": query, "the cache's keys": cache._keys.rows, "mask": scoring.mask}
        inputs |= arrays_among(query.device, alibi_slopes=options.get("alibi_slopes"), sinks=options.get("sinks"))
        result, lse = _results(query, cache.value_dim, out, options.get("return_lse", False), inputs)
        for run, own, rows in self._each(counts):
            if rows.start < rows.stop:
                run.attend(
                    layer,
                    query[rows],
                    own,
                    _of_rows(scoring, rows),
                    result[rows],
                    None if lse is None else lse[rows, :, None],
                )
        result = result if out is None else out
        return result if lse is None else (result, lse)

    def attention_mass(self, layer: int, query: Any, options: Mapping[str, Any]) -> Array:
        """One table at a time."""
        query, scoring = self.check(layer, query, options)
        cache, start = self._manager.memory.caches[layer].exact, 0
        mass = cache._backend.zeros((len(self._counts), cache.num_kv_heads, self._longest(layer)), FLOAT32.dtype)
        for number, (run, within) in enumerate(self._members):
            rows, tables = slice(start, start := start + self._counts[number]), run.tables(layer, within)
            own = run.restricted(layer, _of_rows(scoring, rows), query.shape[1])
            for first, table in enumerate(tables):
                heads = slice(first * (width := query.shape[1] // len(tables)), (first + 1) * width)
                keys, places, size = table.caches.both._keys, table.places, table.block_size
                if rotation := run.rotation(layer):
                    keys, places = (
                        Plane(read(tables, 0, table.held, None, [rotation])[0][None], FLOAT32),
                        places[:1] * 0,
                    )
                    size = table.held
                batch = batch_of(
                    [places], [table.held], [table.rounded] if keys.rounded else None, [self._counts[number]], size
                )
                into = mass[number : number + 1, first : first + table.caches.heads]
                cache._backend.attention_mass(query[rows, heads], keys, batch._sequences, _of_heads(own, heads), into)
        return mass


def _of_rows(scoring: Scoring, rows: slice) -> Scoring:
    mask = scoring.mask
    return scoring if mask is None else scoring._replace(mask=own_part(mask, rows, mask.shape[2]))


def _of_heads(scoring: Scoring, heads: slice) -> Scoring:
    slopes, sinks = (None if each is None else each[heads] for each in (scoring.slopes, scoring.sinks))
    mask = scoring.mask if scoring.mask is None or scoring.mask.shape[1] == 1 else scoring.mask[:, heads]
    return scoring._replace(slopes=slopes, sinks=sinks, mask=mask)

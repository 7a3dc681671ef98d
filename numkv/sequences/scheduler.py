"""Continuous batching: which requests take which tokens in the next step. It uses only `KVCache`'s public methods."""

import io
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from numkv.checks.indices import as_vector
from numkv.checks.scalars import as_integer, as_size
from numkv.compression.eviction import Eviction
from numkv.compression.snapkv import SnapKV
from numkv.core.errors import BoundsError, DTypeError, InvalidArgumentError, OutOfBlocksError
from numkv.models.footprint import Load, layout_of, pool_bytes
from numkv.models.layers import AttentionLayer
from numkv.sequences.blocks.record import as_tokens
from numkv.sequences.kvcache import KVCache

CHUNK_SIZE, MAX_RUNNING = 512, 128
_MOST_AWAITED = 64


@dataclass(eq=False)  # hashable, so that it is its own id in the cache
class Request:
    """A prompt and its reply so far."""

    prompt: list[int] = field(repr=False)
    max_new_tokens: int
    end_tokens: frozenset[int]
    reply: list[int] = field(default_factory=list, repr=False)
    finished: bool = False
    preemptions: int = 0


Chunks = dict[Request, list[int]]


def _common_length(one: list[int], other: list[int]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))


def _most_kept(policy: Any, prompt: int, following: int, block_size: int) -> int | None:
    """The most tokens that a head holds on average under a policy, if that is known."""
    if not isinstance(policy, Eviction):
        return max(prompt, policy.budget + following) if type(policy) is SnapKV else None
    budget = int(np.max(policy.budget)) + (block_size - 1) * (policy.guaranteed < 1)  # each has a last block of its own
    return max(prompt, budget + following) if policy.slack is None else budget + policy.slack + 1


class Scheduler:
    """Serves requests from a `KVCache`, oldest first, as many at a time as fit, and at most `max_running`.

    Prompts are computed `chunk_size` tokens at a time, and what several share is computed once. When the pool is full,
    the youngest request gives way, and goes on later. Leaving a `with` block frees every unfinished request's blocks.
    The cache may hold other sequences too, which are left alone. Use a scheduler from one thread at a time.

    >>> kv = KVCache(num_layers=1, num_kv_heads=2, head_dim=64, num_blocks=8)
    >>> with Scheduler(kv) as scheduler:
    ...     request = scheduler.add([5, 6, 7], max_new_tokens=2)
    ...     while chunks := scheduler.schedule():
    ...         with kv.step(chunks) as step:
    ...             x = np.ones((len(step.positions), 2, 64), np.float32)
    ...             out = step.attend(0, x, x, x)
    ...         for each in filter(scheduler.is_due, chunks):
    ...             scheduler.append(each, 9)
    >>> request.reply
    [9, 9]
    """

    def __init__(self, kv: KVCache, *, chunk_size: int = CHUNK_SIZE, max_running: int = MAX_RUNNING) -> None:
        if not isinstance(kv, KVCache):
            raise DTypeError("kv", f"kv is a {type(kv).__name__}, but must be a KVCache")
        self._chunk_size, self._max_running = as_size("chunk_size", chunk_size), as_size("max_running", max_running)
        self._kv, self._room = kv, kv.free_blocks
        layers = [
            replace(layer, dtype=dtype) if isinstance(layer, AttentionLayer) else layer
            for layer, dtype in zip(kv.layers, kv.dtypes, strict=True)
        ]
        self._layout = layout_of(layers, None, kv.block_size)
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []
        self._swapped: dict[Request, bytes] = {}
        self._awaited: dict[int, Request] = {}  # by the hash of a prefix, who was first waited for to compute it
        self._restarted: Request | None = None
        self._is_crowded = False  # from a preemption until a request finishes

    def add(self, prompt_ids: Any, max_new_tokens: int, end_tokens: Any = ()) -> Request:
        """Queue a request, at any time between steps. One that would not fit the pool even alone is a `BoundsError`.

        Its `reply` grows until it has `max_new_tokens` tokens or one of `end_tokens`, and then it is `finished`.
        `preemptions` counts how often it gave way. The request is its own sequence id in the cache.
        """
        as_tokens("prompt_ids", prompt_ids)
        prompt, count = as_vector("prompt_ids", prompt_ids).tolist(), as_size("max_new_tokens", max_new_tokens)
        ends = frozenset(as_vector("end_tokens", end_tokens).tolist())
        self._check_fit(prompt, count)
        self._waiting.append(request := Request(prompt, count, ends))
        return request

    def _check_fit(self, prompt: list[int], new_tokens: int) -> None:
        kv, needed = self._kv, self._least_blocks(len(prompt), new_tokens)
        room = self._room = self._room if self._running else kv.free_blocks
        if needed > room and kv.compression is None:  # A policy moves what it keeps out of shared blocks.
            needed = self._least_blocks(len(prompt), new_tokens, self._lent(prompt))
        if needed > room:
            reason = f"with {new_tokens} new ones needs {needed} blocks, but the cache has room for {room}"
            raise BoundsError("prompt_ids", f"prompt_ids has {len(prompt)} tokens, and {reason}")

    def _lent(self, prompt: list[int]) -> int:
        """The part of a hit that the cache's other sequences hold. What is merely cached takes free blocks."""
        kv = self._kv
        others = (kv.tokens(seq).tolist() for seq in kv if seq not in self._running)
        common = max((_common_length(prompt, tokens) for tokens in others), default=0)
        return min(common - common % kv.block_size, kv.match(prompt))

    def _least_blocks(self, prompt: int, new_tokens: int, lent: int = 0) -> int:
        """What a request takes at its peak, in the smallest steps."""
        kv, layout = self._kv, self._layout
        tokens, kept = prompt + new_tokens - 1, _most_kept(kv.compression, prompt, new_tokens - 1, kv.block_size)
        load = Load(tokens, rollback=kv.rollback, prefilling=0, kept=tokens - lent if lent else kept)
        return (pool_bytes(layout, load) - layout.slack) // layout.unit

    def schedule(self) -> Chunks:
        """The tokens for the next `kv.step`, by request; none once every request is finished.

        After that step, `append` a token to each of them that `is_due`. If the step fails, ask again.
        """
        kv, running, chunks = self._kv, self._running, self._gather()
        while chunks and kv.blocks_needed(chunks) > kv.free_blocks:
            if len(chunks) > 1 and running[-1] in chunks:
                del chunks[running[-1]]  # It keeps its blocks, unless the older ones need those too.
            elif len(running) > 1:
                chunks.pop(running[-1], None)
                self._preempt()
            elif half := len(chunks[running[0]]) // 2:  # Layers that forget tokens need less for a shorter chunk.
                del chunks[running[0]][half:]
            elif kv.compression is not None and running[0] is not self._restarted and not running[0].reply:
                self._restart()
                chunks = self._gather()
            else:
                raise OutOfBlocksError(kv.blocks_needed(chunks), kv.free_blocks)
        return chunks

    def _gather(self) -> Chunks:
        """A token of each reply, and chunks of prompts. No chunk is cut short for the sake of other requests."""
        chunks, prompts = Chunks(), list[Request]()
        budget, index = self._chunk_size, 0
        while index < len(self._running) or (budget > 0 and self._admit(chunks)):
            request, index = self._running[index], index + 1
            if not (chunk := self._next_chunk(request)):
                if self.is_due(request):
                    raise InvalidArgumentError("request", f"{request} is due: append its token before the next step")
                chunks[request] = request.reply[-1:]
            elif budget <= 0 or self._waits_for_one_of(prompts, request):
                budget = 0
            else:
                chunks[request], budget = chunk, budget - len(chunk)
                prompts.append(request)
        return chunks

    def _next_chunk(self, request: Request) -> list[int]:
        kv, most = self._kv, self._chunk_size
        if not (chunk := kv.next_chunk(request, most)):
            return chunk
        length = kv.length(request)
        if kv.compression is not None:  # What it evicts depends on where steps end, so a hit must not move that.
            most -= length % most
        elif self._layout.state_starts and kv.prefix_caching and self._waiting:  # Leave a state for the next prompt.
            shared = _common_length(request.prompt, self._waiting[0].prompt[:-1])
            if length < (boundary := shared - shared % kv.block_size):
                most = boundary - length
        return chunk[:most]

    def _waits_for_one_of(self, prompts: list[Request], request: Request) -> bool:
        """Whether the block that it needs next is about to be computed by another request.

        The cache may not serve that block even then, so no second request that computes it is waited for.
        """
        stop = self._kv.length(request) + self._kv.block_size
        if not self._kv.prefix_caching or stop >= len(request.prompt):
            return False
        prefix = request.prompt[:stop]
        first = next((other for other in prompts if other.prompt[:stop] == prefix), None)
        if first is None:
            return False
        if len(self._awaited) > _MOST_AWAITED:
            self._awaited.clear()
        return self._awaited.setdefault(hash(tuple(prefix)), first) is first

    def _admit(self, chunks: Chunks) -> bool:
        """Start the oldest waiting request, if there is room beside these `chunks`."""
        kv, running = self._kv, self._running
        if not self._waiting or len(running) >= self._max_running:
            return False
        if running and (self._is_crowded or kv.blocks_needed(chunks) >= kv.free_blocks):
            return False
        request = self._waiting[0]
        try:
            if request in self._swapped:
                kv.load(request, io.BytesIO(self._swapped[request]))
                del self._swapped[request]
            else:
                kv.add(request, request.prompt + request.reply)
        except OutOfBlocksError:
            if not running:
                raise
            self._is_crowded = True
            return False
        running.append(request)
        self._waiting.popleft()
        return True

    def _preempt(self) -> None:
        """The youngest is computed again later, as far as it is no longer cached.

        A policy would then take the reply for a part of the prompt, so a compressed sequence is saved instead.
        """
        kv, request = self._kv, self._running[-1]
        if kv.compression is not None and kv.length(request):
            kv.save(request, file := io.BytesIO())
            self._swapped[request] = file.getvalue()
        self._waiting.appendleft(request)
        self._running.pop()
        kv.free(request)
        request.preemptions += 1
        self._is_crowded = True

    def _restart(self) -> None:
        """With no hit, since one from a store may fill the pool before the policy has had a step in which to evict."""
        self._restarted = request = self._running[0]
        self._kv.free(request)
        self._kv.add(request, request.prompt, salt=object())

    def is_due(self, request: Request) -> bool:
        """Whether all of its tokens are computed, so that its logits in the last step choose its next one."""
        return request in self._kv and self._kv.length(request) == len(request.prompt) + len(request.reply)

    def append(self, request: Request, token: int) -> None:
        """Give a request that is due its next token. If that is its last, its blocks are freed."""
        token = as_integer("token", token)
        if request not in self._running or not self.is_due(request):
            raise InvalidArgumentError("request", f"request is {request!r}, which is not due for a token")
        request.reply.append(token)
        if token in request.end_tokens or len(request.reply) == request.max_new_tokens:
            self._kv.free(request)
            self._running.remove(request)
            request.finished, self._is_crowded = True, False

    def close(self) -> None:
        """Drop every unfinished request, and free its blocks."""
        for request in *self._running, *self._waiting:  # An interrupt may have come while one was changing sides.
            if request in self._kv:
                self._kv.free(request)
        for each in self._running, self._waiting, self._swapped, self._awaited:
            each.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

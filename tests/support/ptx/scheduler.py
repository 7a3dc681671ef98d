"""Runs a decoded kernel: many thread blocks at once, always at the earliest basic block that some lane has reached."""

import functools
import math
from collections import Counter

import numpy as np

from . import floats, integers  # noqa: F401 (importing them registers their decoders)
from .accesses import shared_access_bytes
from .collectives import NEED_WHOLE_WARP
from .fault import Fault
from .flow import BARRIERS, Block, basic_blocks, reachable, temporaries
from .machine import POISON, WARP, Machine, decode
from .memory import GlobalMemory, LocalMemory
from .parser import parse
from .record import Launch
from .shared import SharedMemory

_LANES_AT_ONCE = 8192  # Enough to hide Python's cost per instruction, and few enough for registers to stay in cache.
_MOST_BLOCKS_EXECUTED = 2_000_000
_JUMPS = ("bra", "bra.uni", "ret", "exit")


class _DecodedBlock:
    def __init__(self, block: Block, unmasked: set[int]) -> None:
        self.block = block
        self.instructions = [each for each in block.instructions if each.opcode not in _JUMPS]
        self.steps = [decode(instruction, unmasked) for instruction in self.instructions]
        self.opcodes = Counter(instruction.opcode for instruction in block.instructions)
        self.guard = block.instructions[-1].guard
        self.successors = [successor.rank for successor in block.successors]
        self.at_barrier = block.instructions[0].opcode.startswith(BARRIERS)
        self.needs_whole_warp = any(opcode.startswith(NEED_WHOLE_WARP) for opcode in self.opcodes)
        self.gathers = self.at_barrier or self.needs_whole_warp or "bar.warp.sync" in self.opcodes

    @functools.cached_property
    def reachable(self) -> set[Block]:
        return reachable(self.block)

    def divergence(self, reason: str) -> Fault:
        first = next(each for each in self.instructions if each.opcode.startswith(("bar", *NEED_WHOLE_WARP)))
        what = "barrier" if first.opcode.startswith("bar") else "warp collective"
        return Fault(f"divergent {what}: {reason} `{first.text}`")


class Program:
    def __init__(self, text: str) -> None:
        self.module = parse(text)
        blocks = basic_blocks(self.module)
        unmasked = temporaries(blocks)
        self.blocks = [_DecodedBlock(block, unmasked) for block in blocks]
        self.registers = [POISON[bits] for bits in self.module.register_bits]
        self.cell_bytes = min(filter(None, map(shared_access_bytes, self.module.instructions)), default=16)

    def run(self, memory: GlobalMemory, parameters: bytes, threads: int, record: Launch) -> None:
        if len(parameters) != self.module.parameter_bytes:
            raise Fault(f"{len(parameters)} bytes of parameters, but the kernel takes {self.module.parameter_bytes}")
        total, at_once = math.prod(record.grid), _LANES_AT_ONCE // threads
        for first in range(0, total, at_once):
            blocks = range(first, min(first + at_once, total))
            machine = Machine(self.registers, record.grid, blocks, threads)
            machine.parameters, machine.memory, machine.record = parameters, memory, record
            machine.shared = SharedMemory(len(blocks), threads, record.shared_bytes, self.cell_bytes)
            machine.local = LocalMemory(machine.size, self.module.local_bytes)
            try:
                with np.errstate(all="ignore"):  # Inactive lanes compute on garbage.
                    _Run(self.blocks, machine).finish()
            except Fault as fault:
                raise Fault(f"{self.module.name}: {fault}") from None


class _Run:
    def __init__(self, blocks: list[_DecodedBlock], machine: Machine) -> None:
        self.blocks, self.machine = blocks, machine
        self.exited = np.zeros(machine.size, bool)
        self.live = machine.size
        self.ready = {0: ~self.exited}  # By rank: the lanes that will run that block next.
        self.waiting: dict[int, np.ndarray] = {}  # The same, for lanes whose warp or thread block has yet to arrive.
        self.executions = Counter()

    def finish(self) -> None:
        for _ in range(_MOST_BLOCKS_EXECUTED):
            if not self.ready and not self._release_waiting():
                break
            rank = min(self.ready)
            block, mask = self.blocks[rank], self.ready.pop(rank)
            if block.gathers:
                mask = self._gather(rank, mask)
            if mask is not None:
                self._execute(block, mask)
        else:
            raise Fault("the kernel does not end")
        for block, lanes in self.executions.items():
            for opcode, count in block.opcodes.items():
                self.machine.record.opcodes[opcode] += count * lanes

    def _group_size(self, block: _DecodedBlock) -> int:
        return self.machine.threads if block.at_barrier else WARP

    def _gather(self, rank: int, mask: np.ndarray) -> np.ndarray | None:
        """The lanes whose group is all here. The others are left waiting; threads that have exited are not awaited."""
        block = self.blocks[rank]
        if rank in self.waiting:
            mask = mask | self.waiting.pop(rank)
        if mask.all():
            return mask
        size = self._group_size(block)
        complete = (mask | self.exited).reshape(-1, size).all(axis=1).repeat(size)
        if (late := mask & ~complete).any():
            self.waiting[rank] = late
        mask = mask & complete
        if block.needs_whole_warp and (mask.reshape(-1, WARP).sum(axis=1) % WARP).any():
            raise block.divergence("some lanes of a warp have exited before")
        return mask if mask.any() else None

    def _release_waiting(self) -> bool:
        """With nothing left to run, exits may have completed a group. If they have not, the threads are deadlocked."""
        for rank in sorted(self.waiting):
            if (mask := self._gather(rank, self.waiting[rank])) is not None:
                self.ready[rank] = mask
                return True
        if self.waiting:
            raise self.blocks[min(self.waiting)].divergence("some threads wait elsewhere and never reach")
        return False

    def _check_none_skips(self, block: _DecodedBlock, mask: np.ndarray) -> None:
        """Returning before a barrier is fine. Going around it, on to the code that follows it, is not."""
        for rank, waiting in self.waiting.items():
            awaited = self.blocks[rank]
            if block.block in awaited.reachable and awaited.block not in block.reachable:
                size = self._group_size(awaited)
                if (waiting.reshape(-1, size).any(axis=1) & mask.reshape(-1, size).any(axis=1)).any():
                    raise awaited.divergence("some threads went around")

    def _execute(self, block: _DecodedBlock, mask: np.ndarray) -> None:
        machine, active = self.machine, np.count_nonzero(mask)
        self.executions[block] += active
        if block.steps:
            if self.waiting:
                self._check_none_skips(block, mask)
            machine.mask = None if active == self.live else mask
            machine.lanes = machine.all_lanes if active == machine.size else np.flatnonzero(mask)
            try:
                for step in block.steps:
                    step(machine)
            except Fault as fault:
                raise Fault(f"{fault} in `{block.instructions[block.steps.index(step)].text}`") from None
        if block.guard:
            predicate, jumps_if = block.guard
            holds = mask & machine.registers[predicate.index]
            if_true, if_false = block.successors if jumps_if else block.successors[::-1]
            holding = np.count_nonzero(holds)
            if holding:
                self._send(if_true, holds)
            if holding < active:
                self._send(if_false, mask ^ holds)
        elif block.successors:
            self._send(block.successors[0], mask)
        else:
            self.exited = self.exited | mask
            self.live -= active

    def _send(self, rank: int, mask: np.ndarray) -> None:
        self.ready[rank] = self.ready[rank] | mask if rank in self.ready else mask

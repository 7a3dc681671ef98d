"""Running a checked call's launches again on other arrays, with only their addresses changed.

The checks of a call see only its arrays' devices, dtypes, shapes, strides, writability and overlap, and its slots.
Its kernels depend on those and on alignment. If any of them differs a replay declines, having done nothing, and the
caller checks in full: so there is one set of rules, and only it raises errors.
"""

import itertools
from typing import Any

import numpy as np

from numkv.core.operands import Indices
from numkv.core.replays import Replay, SlotRule
from numkv.cuda.runtime import driver
from numkv.cuda.runtime.array import VECTOR_BYTES, DeviceArray
from numkv.cuda.runtime.foreign import quick_view
from numkv.cuda.runtime.queue import Queue


def _signature(array: DeviceArray) -> tuple[Any, ...]:
    return array.shape, array.strides, array.dtype, array._writeable, array.memory.ordinal, array.address % VECTOR_BYTES


def _slots_signature(slots: Any) -> tuple[Any, ...] | None:
    """Slots must be the very same, since only the full checks look at other ones."""
    return (
        (slots.dtype, slots.shape, slots.tobytes()) if type(slots) is np.ndarray and slots.dtype.kind in "iu" else None
    )


def _distances(arrays: list[DeviceArray], written: range) -> list[tuple[int, int, int, float, float]]:
    """Pairs of arrays, how far apart they are, and the open range in which any other distance is not to be trusted."""
    reaches = [[bound - array.address for bound in array.byte_bounds()] for array in arrays]
    rules: list[tuple[int, int, int, float, float]] = []
    for first, second in itertools.combinations(range(len(arrays)), 2):
        distance = arrays[second].address - arrays[first].address
        if distance == 0:  # The parameters do not tell which of the two they point to.
            rules.append((first, second, 0, -np.inf, np.inf))
        elif first in written or second in written:
            (low, high), (other_low, other_high) = reaches[first], reaches[second]
            rules.append((first, second, distance, low - other_high, high - other_low))
    return rules


def _patches(queue: Queue, addresses: list[int]) -> list[list[tuple[int, int]]] | None:
    """For each launch, the words that hold one of `addresses`, and which. None if a launch points to a temporary."""
    numbers = {address: number for number, address in enumerate(addresses) if address}
    kept = [range(each.owner.address, each.owner.address + each.owner.nbytes) for each in queue.residents]
    patches = []
    for kernel, _, parameters in queue.launches:
        pointers = {word: parameters[word] for word in kernel.address_words if parameters[word]}
        if not all(address in numbers or any(address in each for each in kept) for address in pointers.values()):
            return None
        patches.append([(word, numbers[address]) for word, address in pointers.items() if address in numbers])
    return patches


def record(
    queue: Queue, checked: Indices | None, operands: tuple[Any, ...], written: range, rule: SlotRule | None = None
) -> Replay | None:
    """With a finished call's queue and any slots bound, a `Recorder`."""
    count, arrays, residents = len(operands), list(operands[:-1] if rule else operands), queue.residents
    scratches, slots, uploaded = queue.scratches, None, None
    if rule and checked:  # This replay may outlive any stream, so it holds no device memory, and uploads the slots.
        slots, uploaded = _slots_signature(operands[-1]), checked.values
        scratches, residents = [(residents[0].owner.address, uploaded.nbytes)], []
    patches = _patches(queue, [*(array.address for array in arrays), *(address for address, _ in scratches)])
    if patches is None or (rule and slots is None):
        return None
    signatures, distances = list(map(_signature, arrays)), _distances(arrays, written)
    launches = [(run, parameters, own) for (_, run, parameters), own in zip(queue.launches, patches, strict=True)]
    scratch_sizes = [nbytes for _, nbytes in scratches]

    def replay(operands: tuple[Any, ...]) -> bool:
        if len(operands) != count or (slots and _slots_signature(operands[-1]) != slots):
            return False
        addresses, memories = [], []
        for array, signature in zip(operands, signatures, strict=False):
            if type(array) is not DeviceArray:
                try:
                    array = quick_view(array)
                except (BufferError, RuntimeError):
                    return False
            if array is None or _signature(array) != signature:
                return False
            addresses.append(array.address)
            memories.append(array.memory)
        for first, second, before, low, high in distances:
            if low < (distance := addresses[second] - addresses[first]) < high and distance != before:
                return False
        with Queue(memories + residents) as queue:
            for nbytes in scratch_sizes:
                addresses.append(queue.scratch(nbytes))
            if uploaded is not None:
                driver.upload(addresses[-1], uploaded, queue.stream)
            for run, template, own in launches:
                parameters = template[:]
                for word, number in own:
                    parameters[word] = addresses[number]
                run(queue.stream, parameters)
        return True

    return replay

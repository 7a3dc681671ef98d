"""Running a checked call's launches again on other arrays, with only their addresses changed.

The checks of a call see only its arrays' devices, dtypes, shapes, strides, writability and overlap, and its slots.
Its kernels depend on those and on alignment. If any of them differs a replay declines, having done nothing, and the
caller checks in full: so there is one set of rules, and only it raises errors.
"""

import itertools
from collections.abc import Callable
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
    is_readable = type(slots) is np.ndarray and slots.dtype.kind in "iu"
    return (slots.dtype, slots.shape, slots.tobytes()) if is_readable else None


def _slots_checker(given: Any, checked: np.ndarray, rule: SlotRule) -> Callable[[Any], np.ndarray | None] | None:
    """From a later call's first argument, its slots. An array must be the same: only full checks look at others."""
    if type(given) is int:
        return lambda position: checked + (position - given) if 0 <= position < rule.stop else None
    signature = _slots_signature(given)
    return (lambda slots: checked if _slots_signature(slots) == signature else None) if signature else None


def _distances(arrays: list[DeviceArray], written: list[bool]) -> list[tuple[int, int, int, float, float]]:
    """Pairs of arrays, how far apart they are, and the open range in which any other distance is not to be trusted."""
    reaches = [[bound - array.address for bound in array.byte_bounds()] for array in arrays]
    rules: list[tuple[int, int, int, float, float]] = []
    for first, second in itertools.combinations(range(len(arrays)), 2):
        distance = arrays[second].address - arrays[first].address
        if distance == 0:  # The parameters do not tell which of the two they point to.
            rules.append((first, second, 0, -np.inf, np.inf))
        elif written[first] or written[second]:
            (low, high), (other_low, other_high) = reaches[first], reaches[second]
            rules.append((first, second, distance, low - other_high, high - other_low))
    return rules


def _patches(queue: Queue, addresses: list[int]) -> list[list[tuple[int, int]]] | None:
    """For each launch, the words that hold one of `addresses`, and which. None if a launch points to a temporary."""
    numbers = {address: number for number, address in enumerate(addresses) if address}
    kept = [range(each.owner.address, each.owner.address + each.owner.nbytes) for each in queue.residents]
    patches = []
    for kernel, _, parameters in queue.launches:
        pointers = {word: parameters[word] for word in kernel.parameters.address_words if parameters[word]}
        if not all(address in numbers or any(address in each for each in kept) for address in pointers.values()):
            return None
        patches.append([(word, numbers[address]) for word, address in pointers.items() if address in numbers])
    return patches


def record(
    queue: Queue, checked: Indices | None, arguments: tuple[Any, ...], written: range, rule: SlotRule | None = None
) -> Replay | None:
    """With a finished call's queue and any slots bound, a `Recorder`."""
    count, residents, scratches, slots_of = len(arguments), queue.residents, queue.scratches, None
    if rule and checked:  # This replay may outlive any stream, so it holds no device memory, and uploads the slots.
        slots_of = _slots_checker(arguments[0], checked.values, rule)
        scratches, residents = [(residents[0].owner.address, checked.values.nbytes)], []
    arrays = {number: each for number, each in enumerate(arguments) if type(each) is DeviceArray}
    patches = _patches(queue, [*(each.address for each in arrays.values()), *(address for address, _ in scratches)])
    if patches is None or (rule and slots_of is None):
        return None
    signatures = [(number, _signature(array)) for number, array in arrays.items()]
    types = [(number, type(each)) for number, each in enumerate(arguments) if number not in arrays]
    distances = _distances([*arrays.values()], [number in written for number in arrays])
    launches = [(run, parameters, own) for (_, run, parameters), own in zip(queue.launches, patches, strict=True)]
    scratch_sizes = [nbytes for _, nbytes in scratches]

    def replay(arguments: tuple[Any, ...]) -> bool:
        if len(arguments) != count:
            return False
        for number, kind in types:
            if type(arguments[number]) is not kind:
                return False
        if slots_of and (slots := slots_of(arguments[0])) is None:
            return False
        addresses, memories = [], []
        for number, signature in signatures:
            if type(array := arguments[number]) is not DeviceArray:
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
            if slots_of and slots is not None:
                driver.upload(addresses[-1], slots, queue.stream)
            for run, template, own in launches:
                parameters = template[:]
                for word, number in own:
                    parameters[word] = addresses[number]
                run(queue.stream, parameters)
        return True

    return replay

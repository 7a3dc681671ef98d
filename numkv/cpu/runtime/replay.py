"""Running a checked call again on other arrays, in a microsecond where its checks in Python take five to twenty.

The checks of a call see only its arrays' dtypes, shapes, strides, writability and overlap, and its slots. A replay
compares all of those, in compiled code, with the call that passed. If anything differs it declines, having done
nothing, and the caller checks in full: so there is one set of rules, and only it raises errors.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numkv.core.replays import Replay, SlotRule
from numkv.cpu.compiler.jit import compile_entry, inlined
from numkv.cpu.compiler.structs import Floats, Ints, address_of, as_struct, int32s_at, ints_at, stack_ints, words_of
from numkv.cpu.runtime import thread_pool, workers
from numkv.cpu.runtime.kernel import Launched
from numkv.cpu.runtime.signatures import (
    ADDRESS,
    DTYPE,
    HIGH,
    ITEMSIZE,
    LOW,
    MOST_ARGUMENTS,
    SHAPE,
    SIGNATURE_WORDS,
    STRIDES,
    VALUE,
    WRITABLE,
    Signatures,
    signatures_address,
)
from numkv.cpu.runtime.workers import LaunchPlan, whole_pages


class Renewal(NamedTuple):
    """What differs in another step: fields of the job, and a launch's nanoseconds, shared floats and counters."""

    arrays: dict[str, np.ndarray]
    numbers: tuple[tuple[str, int], ...] = ()
    sizes: tuple[float, int, int] | None = None


Renew = Callable[[Any], Renewal | None]  # from another step's operand; None if more than that would change

MOST_SLOTS = 64  # every pair is compared; beyond this the copy takes longer than Python's checks
_MOST_JOB_WORDS = 288

# A record's words: the `LaunchPlan`; these; the job; for each of its pointers, which word that is and whence it comes;
# and the signatures.
_JOB_WORDS, _POINTERS, _ARGUMENTS, _WRITTEN, _TOKENS, _STOP, _PADS, _PAD, _DISTINCT, _LEARNT, _JOB = (
    len(LaunchPlan._fields) + n for n in range(11)
)
_WORD, _WHENCE = 0, 1
_KEPT, _SOME_ARGUMENT, _CHECKED_SLOTS = -1, -2, -3  # whence, other than the number of an argument


@inlined
def _known(record: Ints) -> Ints:
    return record + (_JOB + record[_JOB_WORDS] + 2 * record[_POINTERS])


@inlined
def _learn(record: Ints, given: Ints) -> bool:
    """Keep the arguments' signatures, and find the one that each of the job's arrays views."""
    job = record + _JOB
    for word in range(record[_ARGUMENTS] * SIGNATURE_WORDS):
        _known(record)[word] = given[word]
    for index in range(record[_POINTERS]):
        pointer = job + (record[_JOB_WORDS] + 2 * index)
        address, whence = job[pointer[_WORD]], pointer[_WHENCE]
        if whence == _SOME_ARGUMENT and not address:
            whence = _KEPT
        for argument in range(record[_ARGUMENTS]):
            if whence == _SOME_ARGUMENT and address == given[argument * SIGNATURE_WORDS + ADDRESS]:
                whence = argument
        if whence == _SOME_ARGUMENT:
            return False  # a temporary
        pointer[_WHENCE] = whence
    record[_LEARNT] = 1
    return True


@inlined
def _are_alike(known: Ints, given: Ints, arguments: int, written: int) -> bool:
    differences = 0
    for argument in range(arguments):
        old, new = known + argument * SIGNATURE_WORDS, given + argument * SIGNATURE_WORDS
        for word in range(DTYPE, SIGNATURE_WORDS):
            differences |= old[word] ^ new[word]
        if written >> argument & 1 and new[ADDRESS] and not new[WRITABLE]:
            return False
    return differences == 0


@inlined
def _are_as_apart(known: Ints, given: Ints, arguments: int, written: int) -> bool:
    """Two arrays that are as far from each other as before overlap no more than they did."""
    for first in range(arguments):
        old, new = known + first * SIGNATURE_WORDS, given + first * SIGNATURE_WORDS
        for second in range(first if old[ADDRESS] else 0):  # only arrays have an address
            old_other, new_other = known + second * SIGNATURE_WORDS, given + second * SIGNATURE_WORDS
            distance = old[ADDRESS] - old_other[ADDRESS]
            if new[ADDRESS] - new_other[ADDRESS] != distance:
                if distance == 0:
                    return False  # the job's words do not tell which of the two they view
                if (written >> first | written >> second) & 1 and (
                    new[LOW] < new_other[HIGH] and new_other[LOW] < new[HIGH]
                ):
                    return False
    return True


@inlined
def _take_slots(record: Ints, given: Ints, slots: Ints) -> bool:
    """Make a private copy of the slots, if they follow the rule."""
    for token in range(given[SHAPE]):
        address = given[ADDRESS] + token * given[STRIDES]
        slot = ints_at(address)[0] if given[ITEMSIZE] == 8 else np.int64(int32s_at(address)[0])
        if record[_PADS] and slot == record[_PAD]:
            slot = -1
        elif slot < 0 or slot >= record[_STOP]:
            return False
        elif record[_DISTINCT]:
            for earlier in range(token):
                if slots[earlier] == slot:
                    return False
        slots[token] = slot
    return True


@inlined
def _move_slots(record: Ints, word: int, given: Ints, slots: Ints) -> bool:
    """Move the slots that the job's `word` points to along with the position, if that is in range."""
    recorded, known = ints_at(record[_JOB + word]), _known(record)
    for token in range(record[_TOKENS]):
        slots[token] = recorded[token] + (given[VALUE] - known[VALUE])
    return bool(0 <= given[VALUE] < record[_STOP])


def _replay(scratch: Floats, pool: Ints, record: Ints, arguments: Signatures) -> bool:
    """The first use of a record runs nothing: it is given the arguments that were checked."""
    given, count, size = ints_at(signatures_address(arguments)) + 1, record[_ARGUMENTS], record[_JOB_WORDS]
    if given[-1] != count:
        return False
    if not record[_LEARNT]:
        return bool(_learn(record, given))
    known = _known(record)
    if not _are_alike(known, given, count, record[_WRITTEN]):
        return False
    if not _are_as_apart(known, given, count, record[_WRITTEN]):
        return False
    job, slots = stack_ints(_MOST_JOB_WORDS), stack_ints(MOST_SLOTS)
    for word in range(size):
        job[word] = record[_JOB + word]
    for index in range(record[_POINTERS]):
        pointer = record + (_JOB + size + 2 * index)
        word, whence = pointer[_WORD], pointer[_WHENCE]
        if whence == _CHECKED_SLOTS:
            if not (_take_slots(record, given, slots) if given[ADDRESS] else _move_slots(record, word, given, slots)):
                return False
            job[word] = address_of(slots)
        elif whence != _KEPT:
            job[word] = given[whence * SIGNATURE_WORDS + ADDRESS]
    workers.start(as_struct(LaunchPlan, record), job, scratch, pool)
    return True


@functools.cache
def _entry() -> thread_pool.Enter:
    return compile_entry(_replay)


@functools.cache
def _blank_record(struct: type, arguments: int, slots_field: str | None) -> np.ndarray:
    names = words_of(struct)
    if len(names) > _MOST_JOB_WORDS:
        raise TypeError(f"{struct.__name__} is too large to replay")
    pointers = [(word, _SOME_ARGUMENT) for word, name in enumerate(names) if name.endswith(".address")]
    if slots_field:
        pointers.append((names.index(slots_field), _CHECKED_SLOTS))
    words = np.concatenate([[0] * (_JOB + len(names)), *pointers, [0] * (arguments * SIGNATURE_WORDS)], dtype=np.int64)
    words[[_JOB_WORDS, _POINTERS, _ARGUMENTS]] = len(names), len(pointers), arguments
    return words


def _can_check(slots: Any, rule: SlotRule) -> bool:
    is_readable = type(slots) is int or (
        type(slots) is np.ndarray
        and slots.dtype in (np.int64, np.int32)
        and slots.shape == (rule.tokens,)
        and slots.flags.aligned
    )
    return is_readable and rule.tokens <= MOST_SLOTS and rule.stop > 0 and abs(rule.pad_slot or 0) < 2**63


def record(
    launched: Launched,
    pointed_at: Any,
    arguments: tuple[Any, ...],
    written: range,
    rule: SlotRule | None = None,
    slots_field: str = "target_slots",
    renew: Renew | None = None,
) -> Replay | None:
    """With the first two arguments bound, a `Recorder`. `pointed_at` holds what the job reads beside the arguments.

    With `renew`, the replay can be carried over to another step.
    """
    if len(arguments) > MOST_ARGUMENTS or (rule and not _can_check(arguments[0], rule)):
        return None
    kernel, job, plan, nanoseconds = launched
    enter, words = _entry(), _blank_record(kernel.struct, len(arguments), slots_field if rule else None).copy()
    tokens, stop, pad_slot, distinct = rule or SlotRule(0, 0)
    slot_words = tokens, stop, pad_slot is not None, pad_slot or 0, distinct
    words[:_JOB_WORDS] = plan
    words[_WRITTEN:_LEARNT] = ((1 << written.stop) - (1 << written.start), *slot_words)
    kernel.pack(job, words[_JOB:])
    if not enter(None, None, words, arguments):
        return None
    dtypes = [each.dtype for each in arguments if isinstance(each, np.ndarray)]
    replay = _running(words, plan, nanoseconds, (pointed_at, dtypes))
    if renew is not None:
        _pointer_entry()  # now, so that no later step waits for the compiler
        vars(replay)["carry"] = functools.partial(_carry, words, kernel.struct, plan, nanoseconds, dtypes, renew)
    return replay


def _running(words: np.ndarray, plan: LaunchPlan, nanoseconds: float, alive: Any) -> Replay:
    """The record has only the addresses of what is kept `alive`."""
    if nanoseconds < thread_pool.PARALLEL_NANOSECONDS and not plan.scratch_floats and not plan.shared_floats:
        replay = functools.partial(_entry(), None, None, words)  # no Python frame, which is a tenth of a small write
    else:
        replay = functools.partial(thread_pool.run, plan, nanoseconds, _entry(), words)
    replay.alive = alive  # type: ignore[attr-defined]
    return replay


def _point(record: Ints, word: int, array: Ints) -> None:
    """Python takes ten times as long to find an array's address."""
    record[word] = address_of(array)


@functools.cache
def _pointer_entry() -> Callable[..., None]:
    return compile_entry(_point)


@functools.cache
def _word_of(struct: type, field: str) -> int:
    return _JOB + words_of(struct).index(field)


def _carry(
    words: np.ndarray, struct: type, plan: LaunchPlan, nanoseconds: float, dtypes: Any, renew: Renew, operand: Any
) -> Replay | None:
    if (renewed := renew(operand)) is None:
        return None
    words, (arrays, numbers, sizes) = words.copy(), renewed
    for field, array in arrays.items():
        _pointer_entry()(words, _word_of(struct, field), array)
    for field, number in numbers:
        words[_word_of(struct, field)] = number
    if sizes is not None:
        nanoseconds, shared_floats, counters = sizes
        if (other := (*plan[:2], whole_pages(shared_floats), counters)) != plan:
            words[:_JOB_WORDS] = plan = LaunchPlan._make(other)
    return _running(words, plan, nanoseconds, (arrays, dtypes))

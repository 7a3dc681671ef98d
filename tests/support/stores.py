"""Caches with a prefix store, and a disk that stalls."""

import contextlib
import os
import threading
from pathlib import Path
from unittest import mock

import numkv
from numkv.sequences.store.folder import ENTRY, Folder
from support import sequences

BLOCK_BYTES = sequences.LAYERS * sequences.KV_HEADS * sequences.BLOCK * sequences.DIM * 2 * 4


def open_store(folder, max_bytes=2**24, model="model"):
    return numkv.PrefixStore(folder, max_bytes=max_bytes, model=model)


def prompt_of(number, blocks=3):
    """Its hit is so many blocks."""
    return [number, *range(blocks * sequences.BLOCK)]


def compute(kv, prompt, salt=None):
    hit = sequences.start(kv, "computed", prompt, salt)
    kv.free("computed")
    return hit


def fill(folder, *prompts, **options):
    with open_store(folder, **options) as store:
        for prompt in prompts:
            compute(kv := sequences.make_cache(len(prompt), store=store), prompt)
            kv.flush()


def stored_hit(store, prompt, salt=None):
    """That of a new cache, whose contents are checked, and which `match` foretells."""
    kv = sequences.make_cache(len(prompt), store=store)
    matched, hit = kv.match(prompt, salt), sequences.hit_of(kv, prompt, salt)
    assert matched == hit == kv.stats().stored_hit_tokens
    sequences.assert_accounted(kv)
    kv.flush()
    return hit


def entries(folder):
    return sorted(each for each in Path(folder).iterdir() if ENTRY.fullmatch(each.name))


def disk_use(folder):
    return sum(max(each.st_size, each.st_blocks * 512) for each in map(os.stat, [folder, *Path(folder).iterdir()]))


def assert_within(folder, max_bytes):
    assert sum(each.stat().st_size - 4 for each in entries(folder)) <= max_bytes
    assert disk_use(folder) <= max_bytes * 1.02 + 2**20


class Disk:
    """It writes a file only when it is allowed to."""

    def __init__(self):
        self.written, self.is_waiting, self._permits = 0, threading.Event(), threading.Semaphore(0)

    def allow(self, files):
        self._permits.release(files)

    def write(self, folder, name, data, write=Folder.write):
        self.is_waiting.set()
        assert self._permits.acquire(timeout=120), "something waits for the disk"
        write(folder, name, data)
        self.written += 1


@contextlib.contextmanager
def stalled():
    disk = Disk()
    with mock.patch.object(Folder, "write", lambda *args: disk.write(*args)):
        try:
            yield disk
        finally:
            disk.allow(10**4)

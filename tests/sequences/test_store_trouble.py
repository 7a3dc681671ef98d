"""PrefixStore with damaged files, and with real processes: killed, forked, several at once, and unable to write."""

import functools
import os
import random
import shutil
import sqlite3
import textwrap
import warnings
from contextlib import closing, contextmanager

import pytest
from support import hybrids
from support.processes import run
from support.sequences import hit_of, make_cache
from support.stores import BLOCK_BYTES, assert_within, compute, entries, fill, open_store, prompt_of, stored_hit

import numkv
from numkv.sequences.store import index
from numkv.sequences.store.folder import INDEX

pytestmark = pytest.mark.filterwarnings("error:the prefix store")

A, B = prompt_of(101), prompt_of(102)


@contextmanager
def one_warning(message):
    with pytest.warns(RuntimeWarning, match=message) as caught:
        yield
    assert len(caught) == 1


def flip(path, at=100):
    data = bytearray(path.read_bytes())
    data[at] ^= 255
    path.write_bytes(data)


def files_of(folder, prompt):
    """In the order of its blocks."""
    found = []
    for blocks in range(1, len(prompt) // 4 + 1):
        before = entries(folder)
        fill(folder, prompt[: 4 * blocks + 1])
        found += set(entries(folder)).difference(before)
    return found


DAMAGE = {
    "checksum": lambda path, other: flip(path),
    "size": lambda path, other: os.truncate(path, 100),
    "wrong size": lambda path, other: path.write_bytes(path.read_bytes() + b"0"),
    "wrong checksum": lambda path, other: shutil.copyfile(other, path),
    "missing": lambda path, other: path.unlink(),
}


@pytest.mark.parametrize("is_open", [False, True], ids=["closed", "open"])
@pytest.mark.parametrize("name", DAMAGE)
def test_damaged_entries_end_the_hit_and_are_written_again(tmp_path, name, is_open):
    first, *later = files_of(tmp_path, A)
    store = open_store(tmp_path) if is_open else None
    for path in later:
        DAMAGE[name](path, first)
    with one_warning(f"was damaged.*{name}"), store or open_store(tmp_path) as store:
        assert stored_hit(store, A) == 4
        assert compute(make_cache(store=store), A) == 4
    assert stored_hit(open_store(tmp_path), A) == 12


def test_a_file_that_changes_after_match_is_checked_again(tmp_path):
    last = files_of(tmp_path, A)[-1]
    with one_warning("checksum"), open_store(tmp_path) as store:
        assert (kv := make_cache(store=store)).match(A) == 12
        flip(last)
        os.utime(last, (0, 0))
        assert kv.match(A) == hit_of(kv, A) == 8


def test_windows_and_states_fall_back_to_a_shorter_hit_whichever_entry_is_damaged(tmp_path):
    prompt, hits = list(range(17)), set()
    with open_store(tmp_path) as store:
        hybrids.prefill(hybrids.make_cache(store=store), "a", prompt, most=4)
    for path in entries(tmp_path):
        flip(path)
        with warnings.catch_warnings(action="ignore"), open_store(tmp_path) as store:
            kv = hybrids.make_cache(store=store)
            hits.add(matched := kv.match(prompt))
            assert hybrids.hit_of(hybrids.make_cache(store=store), prompt) == matched
        flip(path)
    assert hits == {0, 4, 8, 12, 16}


INDEX_DAMAGE = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: os.truncate(path, 0),
    "cut": lambda path: os.truncate(path, 5000),
    "noise": lambda path: path.write_bytes(random.Random(0).randbytes(30000)),
    "read-only header": lambda path: flip(path, 18),
    "version": lambda path: flip(path, 63),
}


@pytest.mark.parametrize("is_open", [False, True], ids=["closed", "open"])
@pytest.mark.parametrize("name", INDEX_DAMAGE)
def test_a_store_with_a_damaged_index_starts_again(tmp_path, name, is_open):
    fill(tmp_path, A)
    store = open_store(tmp_path) if is_open else None
    INDEX_DAMAGE[name](tmp_path / INDEX)
    with one_warning("was damaged.*index"), store or open_store(tmp_path) as store:
        compute(make_cache(store=store), B)
    store = open_store(tmp_path)
    assert (stored_hit(store, A), stored_hit(store, B), store.nbytes) == (0, 12, 3 * BLOCK_BYTES)


def test_no_wrong_byte_in_the_index_fails_a_call_or_breaks_the_bound(tmp_path):
    fill(original := tmp_path / "original", A, B)
    used = [at for at, byte in enumerate((original / INDEX).read_bytes()) if byte]
    for at in random.Random(0).sample(used, 40):
        flip((folder := shutil.copytree(original, tmp_path / str(at))) / INDEX, at)
        with warnings.catch_warnings(action="ignore"):
            assert stored_hit(open_store(folder), A) in (0, 4, 8, 12)
            fill(folder, *map(prompt_of, (1, 2, 3, 3)), max_bytes=6 * BLOCK_BYTES)
            assert stored_hit(open_store(folder), prompt_of(3)) == 12, at
        assert len(entries(folder)) <= 7, at


def test_an_index_from_a_backup_leaves_no_file_uncounted(tmp_path):
    fill(tmp_path, A)
    backup = (tmp_path / INDEX).read_bytes()
    fill(tmp_path, B)
    (tmp_path / INDEX).write_bytes(backup)
    with one_warning("lacked some files"), open_store(tmp_path) as store:
        assert (stored_hit(store, A), len(entries(tmp_path))) == (12, 3)


def test_a_folder_that_is_removed_in_use_stays_removed(tmp_path):
    with one_warning("cannot be written"), open_store(tmp_path / "store") as store:
        shutil.rmtree(tmp_path / "store")
        assert [compute(make_cache(4, store=store), each) for each in (A, B, A)] == [0, 0, 0]
    assert (list(tmp_path.iterdir()), store.nbytes) == ([], 0)


def test_hits_need_no_lock_and_writes_give_up_on_one(tmp_path, monkeypatch):
    fill(tmp_path, A)
    monkeypatch.setattr(index, "PATIENCE", 0.01)
    with closing(sqlite3.connect(tmp_path / INDEX)) as other:
        other.execute("BEGIN EXCLUSIVE")
        with one_warning("cannot be written.*locked"), open_store(tmp_path) as store:
            kv = make_cache(4, store=store)
            assert [compute(kv, each) for each in (A, B, A)] == [12, 0, 12]
            assert store.nbytes == 3 * BLOCK_BYTES


def test_trouble_that_no_call_reported_is_reported_when_the_store_goes(tmp_path):
    store = open_store(tmp_path)
    store._folder.trouble.unwritable("no space")
    with one_warning("no space"):
        del store


PRELUDE = """
import itertools, os, random, resource, shutil, signal, sys, tempfile, time, traceback, warnings
from support.sequences import hit_of, make_cache
from support.stores import *

warnings.filterwarnings("error", "the prefix store")
warnings.filterwarnings("ignore", ".*use of fork")
folder, A, B = os.environ["FOLDER"], prompt_of(101), prompt_of(102)
hit_of(warm := make_cache(), A), compute(warm, A), hit_of(warm, A)  # so that no child loads a kernel

def spawn(work, *args):
    if child := os.fork():
        return child
    try:
        work(*args)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)

def join(child):
    assert os.waitpid(child, 0)[1] == 0

def serve(seed, requests, max_bytes):
    choose = random.Random(seed).randrange
    with open_store(folder, max_bytes) as store:
        kv = make_cache(12, store=store)
        for _ in range(requests):
            hit_of(kv, prompt := prompt_of(choose(8), choose(1, 9)))
            compute(kv, prompt)

def warned(work):
    with warnings.catch_warnings(record=True, action="always") as caught:
        work()
    return [str(each.message) for each in caught]
"""


def run_with(folder, code):
    return run(PRELUDE + textwrap.dedent(code), quiet=True, FOLDER=folder)


posix = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@posix
def test_after_a_kill_at_any_point_every_entry_is_whole_and_counted(tmp_path):
    """Every other pair of processes dies at a random time, and the others at a random call of the system."""
    code = """
    def die_at(count):
        def hook(event, args, calls=itertools.count(1)):
            if event in ("open", "os.rename", "os.remove", "sqlite3.connect") and next(calls) == count:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(hook)

    def victim(seed, count):
        warnings.simplefilter("ignore")
        if count:
            die_at(count)
        serve(seed, 10**4, 20 * BLOCK_BYTES)

    chance, hits = random.Random(0), 0
    for turn in range(16):
        children = [spawn(victim, 2 * turn + at, turn % 2 * chance.randrange(1, 120)) for at in range(2)]
        for child in children:
            if not turn % 2:
                time.sleep(chance.uniform(0, 0.04))
                os.kill(child, signal.SIGKILL)
            assert os.waitpid(child, 0)[1] == signal.SIGKILL
        assert_within(folder, 20 * BLOCK_BYTES)
        with warnings.catch_warnings(record=True, action="always") as caught, open_store(folder) as store:
            hits += sum(stored_hit(store, prompt_of(number, 8)) for number in range(8))
        assert all("is missing" in str(each.message) for each in caught), caught[0].message
    print(hits)
    """
    assert int(run_with(tmp_path, code)) > 0
    with warnings.catch_warnings(action="ignore"):
        fill(tmp_path, prompt_of(50, 20), max_bytes=20 * BLOCK_BYTES)
    assert (stored_hit(open_store(tmp_path), prompt_of(50, 20)), len(list(tmp_path.iterdir()))) == (80, 21)


@posix
@pytest.mark.parametrize("blocks", [20, 1000])
def test_processes_make_and_share_a_folder_without_trouble(tmp_path, blocks):
    folder = tmp_path / "new" / "store"
    run_with(folder, f"for each in [spawn(serve, seed, 40, {blocks} * BLOCK_BYTES) for seed in range(4)]: join(each)")
    assert_within(folder, blocks * BLOCK_BYTES)
    assert {each.stat().st_mode & 0o077 for each in [folder, *folder.iterdir()]} == {0}
    with open_store(folder) as store:
        tokens = sum(stored_hit(store, prompt_of(number, 8)) for number in range(8))
        assert tokens // 4 == store.nbytes // BLOCK_BYTES == len(entries(folder)) >= min(blocks, 50) * 0.5


@posix
def test_a_fork_and_an_exit_without_flush_lose_nothing(tmp_path):
    code = """
    def slowly(*args, write=Folder.write):
        time.sleep(0.01)
        write(*args)

    def child(number):
        assert hit_of(kv, prompt_of(number)) == 12
        compute(kv, prompt_of(number + 10, 7))  # in place of the blocks that the parent is writing
        kv.flush()

    Folder.write = slowly
    kv, children = make_cache(8, store=open_store(folder)), []
    for number in range(4):
        compute(kv, prompt_of(number))
        time.sleep(number * 0.003)
        children.append(spawn(child, number))
    for each in children:
        join(each)
    compute(kv, A)
    compute(make_cache(store=open_store(folder)), B)
    """
    run_with(tmp_path, code)
    with open_store(tmp_path) as store:
        assert [stored_hit(store, prompt_of(number)) for number in (0, 1, 2, 3, 101, 102)] == [12] * 6
        assert [stored_hit(store, prompt_of(number, 7)) for number in range(10, 14)] == [28] * 4


@posix
def test_a_full_disk_and_a_read_only_folder_still_give_hits(tmp_path):
    """The system refuses the bytes beyond a limit on a file's size as it does those beyond the disk's."""
    code = """
    def use():
        with open_store(folder) as store:
            kv = make_cache(4, store=store)
            assert [compute(kv, each) for each in (A, B, A, B)] == [12, 0, 12, 0]
            assert store.nbytes == 3 * BLOCK_BYTES

    def use_large_blocks():
        with open_store(folder) as store:
            compute(make_cache(block_size=256, store=store), prompt_of(1, 130))

    def full(limit, work):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        [message] = warned(work)
        assert "cannot be written" in message, message

    def clear():
        with contextlib.suppress(OSError):  # This limit stays, whereas a disk would now have room for the index.
            open_store(folder + "/other").clear()
        assert not entries(folder + "/other")
        shutil.rmtree(folder + "/other")

    def read_only():
        global folder
        if not os.getuid():
            os.setuid(65534)
        with tempfile.TemporaryDirectory() as folder:
            fill(folder, A)
            for files_too in False, True:
                for each in Path(folder).iterdir() if files_too else ():
                    each.chmod(0o400)
                os.chmod(folder, 0o500)
                [message] = warned(use)
                assert "cannot be written" in message, message

    fill(folder, A)
    for limit, work in (0, use), (5000, use), (2**16, use_large_blocks):
        join(spawn(full, limit, work))
    fill(folder + "/other", A)
    join(spawn(full, 0, clear))
    join(spawn(read_only))
    """
    run_with(tmp_path, code)
    assert len(list(tmp_path.iterdir())) == 4
    fill(tmp_path, B)
    assert [stored_hit(open_store(tmp_path), each) for each in (A, B)] == [12, 12]


@pytest.mark.parametrize("name", ["", "a\0b"])
def test_a_name_that_no_folder_can_have_is_refused(name):
    with pytest.raises(numkv.InvalidArgumentError, match="no folder's name"):
        open_store(name)


def test_an_index_that_is_locked_or_read_only_is_not_taken_for_damaged(tmp_path, monkeypatch):
    fill(tmp_path, A)
    monkeypatch.setattr(index, "PATIENCE", 0.01)
    store, before = open_store(tmp_path), (tmp_path / INDEX).read_bytes()

    def fail(*_):
        raise error

    monkeypatch.setattr(index.Index, "_change", fail)
    for name, is_writable in ("SQLITE_BUSY", True), ("SQLITE_READONLY", False):
        (error := sqlite3.OperationalError(name)).sqlite_errorname = name
        monkeypatch.setattr(os, "access", lambda *_, answer=is_writable: answer)
        with pytest.raises(OSError, match="cannot be cleared"):
            store.clear()
        assert (tmp_path / INDEX).read_bytes() == before


@pytest.mark.parametrize(
    ("forgery", "message"),
    [
        ("INSERT INTO entries SELECT prefix, 'x/y', nbytes, is_lasting, 0 FROM entries", "a wrong name"),
        ("CREATE TRIGGER stays BEFORE DELETE ON prefixes BEGIN SELECT RAISE(IGNORE); END", "not where it should be"),
    ],
)
def test_eviction_refuses_to_follow_a_damaged_index(tmp_path, forgery, message):
    fill(tmp_path, A)
    with closing(sqlite3.connect(tmp_path / INDEX)) as connection, connection:
        connection.execute(forgery)
    with pytest.warns(RuntimeWarning, match=message):
        open_store(tmp_path, BLOCK_BYTES).close()
    assert_within(tmp_path, BLOCK_BYTES)


def test_many_damaged_entries_do_not_cost_a_search_each(tmp_path, monkeypatch):
    layers, prompt, searches = [numkv.AttentionLayer(1, 16, sliding_window=3)], list(range(201)), []
    with open_store(tmp_path) as store:
        hybrids.prefill(hybrids.make_cache(layers, store=store), "a", prompt[:9])
    sound = entries(tmp_path)
    with open_store(tmp_path) as store:
        hybrids.prefill(hybrids.make_cache(layers, store=store), "a", prompt)
    for path in set(entries(tmp_path)).difference(sound):
        os.truncate(path, 0)
    with one_warning("wrong size"), open_store(tmp_path) as store:
        search = (kv := hybrids.make_cache(layers, store=store))._manager.search
        monkeypatch.setattr(kv._manager, "search", lambda *args: searches.append(args) or search(*args))
        assert hybrids.hit_of(kv, prompt) == 8
    assert len(searches) <= 5


def test_a_smaller_bound_frees_a_disk_that_has_no_room_for_the_journal(tmp_path, monkeypatch):
    class OnFullDisk(sqlite3.Connection):
        def execute(self, *args):
            cursor = super().execute(*args)
            if self.total_changes and len(entries(tmp_path)) == 6:
                (error := sqlite3.OperationalError("database or disk is full")).sqlite_errorname = "SQLITE_FULL"
                raise error
            return cursor

    fill(tmp_path, A, B)
    monkeypatch.setattr(sqlite3, "connect", functools.partial(sqlite3.connect, factory=OnFullDisk))
    with open_store(tmp_path, 3 * BLOCK_BYTES) as store:
        assert (stored_hit(store, A), stored_hit(store, B)) == (0, 12)

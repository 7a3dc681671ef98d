"""`python -m numkv store`."""

import sqlite3
from contextlib import closing

import pytest
from support import hybrids
from support.stores import entries, fill, open_store, prompt_of

from numkv.__main__ import main
from numkv.sequences.store.folder import INDEX


def test_it_shows_each_model_and_changes_nothing(tmp_path, capsys):
    fill(tmp_path, prompt_of(1, 100), prompt_of(2), model="small")
    with open_store(tmp_path, model="hybrid\n") as store:
        hybrids.prefill(hybrids.make_cache(store=store), "a", list(range(17)), most=8)
    before = {each: each.read_bytes() for each in tmp_path.iterdir()}
    assert main(["store", str(tmp_path)]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "model       tokens  states  MiB",
        "'hybrid\\n'      16       2  0.0",
        "small          412       0  0.2",
        "total          428       2  0.2",
    ]
    assert before == {each: each.read_bytes() for each in tmp_path.iterdir()}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (None, ""),
        (lambda path: path.write_text("noise" * 100), "not a database"),
        (lambda path: path.unlink(), "no index"),
    ],
    ids=["sound", "damaged", "missing"],
)
def test_it_clears_a_store_whatever_its_index(tmp_path, capsys, damage, message):
    fill(tmp_path, prompt_of(1))
    if damage:
        damage(tmp_path / INDEX)
    assert main(["store", str(tmp_path)]) == bool(damage)
    assert message in capsys.readouterr().err
    assert main(["store", str(tmp_path), "--clear"]) == 0
    assert (capsys.readouterr().out, entries(tmp_path)) == (f"{tmp_path} holds no prefixes\n", [])


@pytest.mark.parametrize(("name", "message"), [("missing", "does not exist"), ("", "holds 'notes.txt'")])
def test_it_leaves_what_is_no_store_alone(tmp_path, capsys, name, message):
    (tmp_path / "notes.txt").touch()
    assert main(["store", str(tmp_path / name), "--clear"]) == 2
    assert message in capsys.readouterr().err
    assert [each.name for each in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("name", [None, b"bytes"])
def test_a_damaged_name_in_the_index_is_reported(tmp_path, capsys, name):
    fill(tmp_path, prompt_of(1))
    with closing(sqlite3.connect(tmp_path / INDEX)) as connection, connection:
        connection.execute("UPDATE models SET name = ?", (name,))
    assert main(["store", str(tmp_path)]) == 1
    assert "--clear replaces a damaged one" in capsys.readouterr().err

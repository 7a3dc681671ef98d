"""numkv imported with every mutant built in, each behind a switch. No file changes, so compiled kernels stay valid."""

import ast
import collections
import importlib.machinery
import importlib.util
import sys
import tomllib
from pathlib import Path

import numpy as np
from mutants import NAMED_FUNCTIONS, find_mutants, is_compiled

PACKAGE = Path(importlib.util.find_spec("numkv").origin).parent
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in sorted(PACKAGE.rglob("*.py"))}
MUTANTS = {mutant.name: mutant for path, text in SOURCES.items() for mutant in find_mutants(path, ast.parse(text))}
_GROUPS = tomllib.loads(Path(__file__).with_name("redundant.toml").read_text())["redundant"]
REDUNDANT = {name for group in _GROUPS for name in group["mutants"]}

active = None
noticed = set()  # The mutants that would have changed what a check decided.


def outdated():
    """What the proofs name and the package no longer has."""
    gone = [name for name in NAMED_FUNCTIONS if not any(f"def {name}(" in text for text in SOURCES.values())]
    return [f"no such function: {name}" for name in sorted(gone)] + [
        f"no such mutant: {name}" for name in sorted(REDUNDANT - set(MUTANTS))
    ]


def raises(name):
    noticed.add(name)
    return active != name


def reached(names):
    """To try a replay's condition both ways would run the call twice, so any test that gets there may feel them."""
    noticed.update(names)
    return True


def called(call, names):
    try:
        return call()
    except Exception:
        noticed.update(names)
        raise


def decided(value, admits, alternatives):
    is_array = isinstance(value, np.ndarray)
    if active is None and (is_array or bool(value) != admits):
        for name, alternative in alternatives.items():
            try:
                is_same = np.array_equal(alternative(), value) if is_array else bool(alternative()) == bool(value)
            except Exception:
                is_same = False
            if not is_same:
                noticed.add(name)
    return value


def _switched(node, mutants):
    """`node`, or the replacement of whichever of its mutants is active."""
    kind, text = mutants[0].kind, ast.unparse(node)
    if kind == "raise":
        return ast.If(ast.parse(f"_switchboard.raises({mutants[0].name!r})", mode="eval").body, [node], [])
    choices = {mutant.name: f"({ast.unparse(mutant.replacement)})" for mutant in mutants}
    if kind == "call":
        text = f"_switchboard.called(lambda: {text}, {list(choices)})"
    elif kind == "replay":
        text = f"_switchboard.reached({list(choices)}) and ({text})"
    else:
        alternatives = ", ".join(f"{name!r}: lambda: {choice}" for name, choice in choices.items())
        text = f"_switchboard.decided(({text}), {kind == 'pass'}, {{{alternatives}}})"
    switches = "".join(f"{choice} if _switchboard.active == {name!r} else " for name, choice in choices.items())
    return ast.parse(f"{switches}({text})", mode="eval").body


class _Rewriter(ast.NodeTransformer):
    def __init__(self, rewrite):
        self._rewrite = rewrite

    def visit(self, node):
        return self._rewrite(self.generic_visit(node))


class _Loader(importlib.machinery.SourceFileLoader):
    def get_code(self, name):
        path = Path(self.path).relative_to(PACKAGE).as_posix()
        tree, by_node = ast.parse(SOURCES[path]), collections.defaultdict(list)
        for mutant in find_mutants(path, tree):
            if mutant.kind != "compiled":
                by_node[mutant.node].append(mutant)
        if by_node:
            _Rewriter(lambda node: _switched(node, by_node[node]) if node in by_node else node).visit(tree)
        return compile(ast.fix_missing_locations(tree), self.path, "exec")

    def exec_module(self, module):
        module._switchboard = sys.modules[__name__]
        super().exec_module(module)


class _Finder(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        spec = super().find_spec(name, path, target) if name.partition(".")[0] == "numkv" else None
        if spec:
            spec.loader = _Loader(name, spec.origin)
        return spec


def install():
    sys.meta_path.insert(0, _Finder)


def activate(name):
    """For good: call it in a child process."""
    global active
    active = name
    if MUTANTS[name].kind == "compiled":
        _recompile_replay(name)


def _recompile_replay(name):
    from numkv.cpu.compiler import disk_cache, jit
    from numkv.cpu.runtime import replay

    tree = ast.parse(SOURCES["cpu/runtime/replay.py"])
    [mutant] = (each for each in find_mutants("cpu/runtime/replay.py", tree) if each.name == name)
    tree = _Rewriter(lambda node: mutant.replacement if node is mutant.node else node).visit(tree)
    kernels = [node for node in tree.body if isinstance(node, ast.FunctionDef) and is_compiled(node)]
    exec(ast.unparse(ast.Module(kernels, [])), vars(replay))
    load = disk_cache.load
    disk_cache.load = lambda variant: None if variant.startswith(replay.__name__) else load(variant)
    disk_cache.save = lambda *_: None
    jit.compiled["unmutated"] = jit.compiled.pop(f"{replay.__name__}._replay", None)  # Old replays still call it.
    replay._entry.cache_clear()
    replay._entry()

"""Every way in which one of numkv's checks can be removed or weakened, found in its syntax tree."""

import ast
import collections
import copy
import dataclasses
import re

_UNCHECKED = re.compile(r"reference|cli/demo|cpu/(?!runtime/replay)")
_CHECK = re.compile(r"_?(check|require|refuse|as_|format_of)")
# Helpers that return one of their arguments once it has passed, and which one.
_PASS_THROUGH = {"as_integer": 1, "as_size": 1, "as_flag": 1, "as_float": 1, "check_range": 1, "check_layout": 0}
_ADMITTING = {"in_range", "starts_like", "_is_real", "is_real_dtype"}
NAMED_FUNCTIONS = {*_PASS_THROUGH, *_ADMITTING, "check_each", "run", "_replay"}  # that these rules look for
_COUNT = re.compile(r"len\(.*\)|.*\.ndim|.*\.shape\[-?\d\]")


@dataclasses.dataclass(eq=False)
class Mutant:
    """`node` becomes `replacement`. The name has no line number, so it outlives edits.

    `kind` is "raise", "call", "guard" (true refuses), "pass" (true admits), "replay" (decides whether a call skips
    its checks) or "compiled" (the same, in a kernel).
    """

    name: str
    kind: str
    node: ast.AST
    replacement: ast.AST


def _with(node, **fields):
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _plus(node, step):
    return ast.BinOp(node, ast.Add() if step > 0 else ast.Sub(), ast.Constant(1))


def _callee(call):
    return getattr(call.func, "id", None) or getattr(call.func, "attr", "")


def _comparisons(node, admits):
    left, operator, right = node.left, type(node.ops[0]), node.comparators[0]
    if operator is ast.NotEq and not admits and any(_COUNT.fullmatch(ast.unparse(side)) for side in (left, right)):
        return [ast.Compare(left, [one_sided], [right]) for one_sided in (ast.Lt(), ast.Gt())]
    if operator not in (ast.Lt, ast.LtE, ast.Gt, ast.GtE):
        return []
    if (operator in (ast.Lt, ast.Gt)) == admits:
        toggled = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}[operator]
        return [ast.Compare(left, [toggled()], [right])]
    return [ast.Compare(left, node.ops, [_plus(right, 1 if (operator in (ast.Lt, ast.LtE)) == admits else -1)])]


def weakenings(node, admits):
    """Yield (description, condition) for conditions that are true more often if `admits`, and otherwise less."""
    match node:
        case ast.Compare(ops=[_]):
            for weaker in _comparisons(node, admits):
                yield f"{ast.unparse(node)} -> {ast.unparse(weaker)}", weaker
        case ast.Compare() if not any(isinstance(operator, ast.Eq | ast.NotEq) for operator in node.ops):
            links = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
            yield from weakenings(ast.BoolOp(ast.And(), [ast.Compare(a, [op], [b]) for a, op, b in links]), admits)
        case ast.BoolOp(values=arms):
            for at, arm in enumerate(arms):
                if isinstance(node.op, ast.And) == admits:
                    rest = arms[:at] + arms[at + 1 :]
                    yield f"without {ast.unparse(arm)}", _with(node, values=rest) if rest[1:] else rest[0]
                for what, weaker in weakenings(arm, admits):
                    yield what, _with(node, values=[*arms[:at], weaker, *arms[at + 1 :]])
        case ast.BinOp(op=ast.BitOr() | ast.BitAnd()):
            for side, arm, other in ("left", node.left, node.right), ("right", node.right, node.left):
                if isinstance(node.op, ast.BitAnd) == admits:
                    yield f"without {ast.unparse(arm)}", other
                for what, weaker in weakenings(arm, admits):
                    yield what, _with(node, **{side: weaker})
        case ast.UnaryOp(op=ast.Not() | ast.Invert()):
            for what, weaker in weakenings(node.operand, not admits):
                yield what, _with(node, operand=weaker)
        case ast.NamedExpr() | ast.Attribute(attr="any" | "all"):
            for what, weaker in weakenings(node.value, admits):
                yield what, _with(node, value=weaker)
        case ast.GeneratorExp():
            for what, weaker in weakenings(node.elt, admits):
                yield what, _with(node, elt=weaker)
        case ast.Call(args=[inner]) if _callee(node) in ("any", "all", "bool"):
            for what, weaker in weakenings(inner, admits):
                yield what, _with(node, args=[weaker])
        case ast.Call(args=[]):
            for what, weaker in weakenings(node.func, admits):
                yield what, _with(node, func=weaker)


def _is_check(statement):
    is_call = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
    return is_call and bool(_CHECK.match(_callee(statement.value)))


def _conditions(kind, node, admits):
    return ((what, kind, node, weaker) for what, weaker in weakenings(node, admits))


def _has_launched(function, node):
    return any(each.lineno < node.lineno and ast.unparse(each).startswith("record = ") for each in function.body)


def _of_a_check(node, parent, function):
    match node:
        case ast.Raise(exc=error) if error is not None:
            is_guarded = isinstance(parent, ast.If) and node in parent.body
            what = f"if {ast.unparse(parent.test)}" if is_guarded else ast.unparse(getattr(error, "func", error))
            yield f"no raise {what}", "raise", node, ast.Pass()
        case ast.If(body=body) if isinstance(body[-1], ast.Raise) or all(map(_is_check, body)):
            yield from _conditions("guard", node.test, False)
        case ast.If() if function.name == "run" and "replay" in ast.unparse(node):
            yield from _conditions("replay", node.test, True)
        case ast.If(body=[last]) if ast.unparse(last) == "return Outcome()" and _has_launched(function, node):
            yield from _conditions("replay", node.test, False)
        case ast.Assign(targets=[ast.Name(id="wrong")]):
            yield from _conditions("guard", node.value, False)
        case ast.Return(value=value) if function.name in _ADMITTING:
            yield from _conditions("pass", value, True)
        case ast.Call(args=args):
            callee = _callee(node)
            what = f"no {callee}({', '.join(map(ast.unparse, args[:2]))})"
            if _is_check(parent) and parent.value is node:
                yield what, "call", node, ast.Constant(None)
            elif _PASS_THROUGH.get(callee, len(args)) < len(args):
                yield what, "call", node, args[_PASS_THROUGH[callee]]
            if callee == "check_range" and len(args) > 2:
                wider = _with(node, args=[*args[:2], _plus(args[2], 1), *args[3:]])
                yield f"{ast.unparse(args[0])} may be {ast.unparse(args[2])}", "call", node, wider
            if callee == "check_each":
                yield from _conditions("pass", args[2], True)


def is_compiled(function):
    return function.name == "_replay" or "inlined" in map(ast.unparse, function.decorator_list)


def _of_a_replay(node, _, function):
    kind = "compiled" if is_compiled(function) else "replay"
    match node:
        case ast.If(body=[ast.Return(value=ast.Constant(value=False | None))]):
            yield f"no decline if {ast.unparse(node.test)}", kind, node.test, ast.Constant(False)
            yield from _conditions(kind, node.test, False)
        case ast.Return(value=ast.Compare()):
            yield f"no decline unless {ast.unparse(node.value)}", kind, node.value, ast.Constant(True)
        case ast.Return(value=ast.Call(func=ast.Name(id="bool"), args=[ast.Compare()])):
            yield from _conditions(kind, node.value, True)
        case ast.Return(value=ast.BoolOp()) | ast.Assign(value=ast.BoolOp(), targets=[ast.Name(id="is_readable")]):
            yield from _conditions(kind, node.value, True)
        case ast.IfExp(orelse=ast.Constant(value=None)):
            yield f"no decline unless {ast.unparse(node.test)}", kind, node.test, ast.Constant(True)
            yield from _conditions(kind, node.test, True)


def _in_functions(parent, function=None):
    for node in ast.iter_child_nodes(parent):
        if function:
            yield node, parent, function
        yield from _in_functions(node, node if isinstance(node, ast.FunctionDef) else function)


def find_mutants(path, tree):
    """`path` is relative to the package."""
    if _UNCHECKED.match(path):
        return []
    find, seen, found = _of_a_replay if path.endswith("/replay.py") else _of_a_check, collections.Counter(), []
    for node, parent, function in _in_functions(tree):
        for what, *rest in find(node, parent, function):
            name = f"{path} {function.name}: {what}"
            seen[name] += 1
            found.append(Mutant(name if seen[name] == 1 else f"{name} #{seen[name]}", *rest))
    return found

"""Reads a script's source, without running any of it."""

import ast
import inspect
import linecache
import operator
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from ddpctl._references import is_library

Function = ast.FunctionDef | ast.Lambda
UNKNOWN = object()
SCALARS = (bool, int, float, str, type(None))
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def fold(node: ast.AST, value_of: Callable[[ast.AST], Any]) -> Any:
    """The value of a condition that the script's settings decide, or else UNKNOWN."""
    match node:
        case ast.Constant(value):
            return value
        case ast.UnaryOp(ast.Not(), operand) if (known := fold(operand, value_of)) is not UNKNOWN:
            return not known
        case ast.BinOp(_, ast.Mod(), period) if fold(period, value_of) == 1:
            return 0
        case ast.BoolOp(kind, operands):
            decisive, parts = isinstance(kind, ast.Or), [fold(each, value_of) for each in operands]
            if any(each is not UNKNOWN and bool(each) == decisive for each in parts):
                return decisive
            return UNKNOWN if UNKNOWN in parts else not decisive
        case ast.Compare(left, [kind], [right]):
            sides = fold(left, value_of), fold(right, value_of)
            with suppress(KeyError, TypeError):
                return UNKNOWN if UNKNOWN in sides else _COMPARISONS[type(kind)](*sides)
    return held if type(held := value_of(node)) in SCALARS else UNKNOWN


def source_of(callee: Any) -> tuple[Function, FunctionType | None, tuple[Any, ...]] | None:
    """The definition; the function, if it exists yet; and the arguments that it has already."""
    bound: tuple[Any, ...] = ()
    if isinstance(callee, Function):
        return callee, None, ()
    if type(callee) is partial:
        callee, bound = callee.func, callee.args
    if type(callee) is MethodType:
        callee, bound = callee.__func__, (callee.__self__, *bound)
    elif type(callee) is not FunctionType:
        callee, bound = inspect.getattr_static(type(callee), "__call__", None), (callee, *bound)
    if type(callee) is not FunctionType:
        return None
    callee = inspect.unwrap(callee)
    node = None if type(callee) is not FunctionType else node_of(callee.__code__)
    return (node, callee, bound) if isinstance(node, Function) else None


@cache
def node_of(code: CodeType) -> Function | ast.Module | None:
    if is_library(code):
        return None
    try:
        tree = _parsed("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:  # The file has been edited since it was read.
        return None
    if code.co_name == "<module>":
        return tree
    for node in ast.walk(tree):
        if isinstance(node, Function) and getattr(node, "name", "<lambda>") == code.co_name:
            first = (*getattr(node, "decorator_list", ()), node)[0]
            if first.lineno == code.co_firstlineno:
                return node
    return None


@cache
def _parsed(source: str) -> ast.Module:
    return ast.parse(source)


@cache
def locals_of(function: Function) -> frozenset[str]:
    own, shared = set[str](), set[str]()
    for node in ast.walk(function):
        match node:
            case ast.arg(name) | ast.Name(name, ast.Store()):
                own.add(name)
            case ast.Global(names) | ast.Nonlocal(names):
                shared.update(names)
    return frozenset(own - shared)


def blocks_of(node: ast.stmt) -> Iterable[list[ast.stmt]]:
    return filter(None, (getattr(node, part, None) for part in ("body", "orelse", "finalbody")))


def covers(body: list[ast.stmt], line: int) -> bool:
    return body[0].lineno <= line <= (body[-1].end_lineno or 0)


def names_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}

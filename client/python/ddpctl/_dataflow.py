"""Follows variables through the rest of a script's source, to see whether training depends on them.

It is a taint analysis. It begins at the line where the script stands, and goes into the script's
own functions. A variable that is assigned before it is read, or that is only logged, reaches
nothing.
"""

import ast
import inspect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType, FunctionType, MethodType
from typing import Any

from torch import nn

from ddpctl._companions import KINDS
from ddpctl._references import is_library, variables_of
from ddpctl._source import (
    SCALARS,
    UNKNOWN,
    Function,
    blocks_of,
    covers,
    fold,
    locals_of,
    names_in,
    node_of,
    source_of,
)

Key = str | tuple[int, Any]  # A name; or an object's id, and one of its attributes or items.
Taint = frozenset[str]  # The variables that a value depends on.

CLEAN: Taint = frozenset()
STATE = object()  # Stands for some part of a model or of an optimizer.
# The methods that change such a thing, beside those whose name ends in an underscore.
MUTATORS = {"step", "zero_grad", "update", "update_parameters", "add_param_group"}
MUTATORS |= {"load_state_dict", "train", "eval"}
MAX_CALL_DEPTH, MAX_STATEMENTS = 4, 50_000


@dataclass
class Use:
    place: str  # As "train.py:12".
    trains: bool  # Otherwise it only decides what is saved.


@dataclass
class Scope:
    file: str
    values: dict[str, Any]  # What the names hold, as far as that is known.
    returned: Taint = CLEAN


@dataclass
class Dataflow:
    tainted: dict[Key, Taint]
    data: set[Key]  # These are the data set's, and whatever reads them is out of sight.
    uses: dict[str, Use] = field(default_factory=dict)
    accumulated: set[str] = field(default_factory=set)  # Their next value depends on their last.
    counted: set[str] = field(default_factory=set)  # Those that come beside the job's batches.

    def follow(self, frames: Sequence[FrameType], *, begun: bool, ended: bool) -> None:
        """From the job's loop, in the first frame, which may have `begun` earlier or be `ended`."""
        self._sources, self._budget = dict(self.tainted), MAX_STATEMENTS
        self._begun, self._ended = begun, ended
        self._calls: list[Function] = []
        self._returning: dict[ast.AST, Taint] = {}  # The call in progress, and its result.
        self._varying: set[Key] = set(self._sources)
        self._job_loops: set[ast.AST] = set()
        self._loops: list[ast.AST | None] = []
        for number, frame in enumerate(frames):
            if (node := node_of(frame.f_code)) is None or isinstance(node, ast.Lambda):
                continue
            if frame.f_locals is not frame.f_globals:
                self.tainted |= {k: v for k, v in self._sources.items() if k in frame.f_locals}
            self._scope = Scope(frame.f_code.co_filename, frame.f_globals | dict(frame.f_locals))
            self._resume(node.body, frame.f_lineno, innermost=number == 0)
            self._returning = {node: self._scope.returned}
            for name in frame.f_code.co_varnames:
                self.tainted.pop(name, None)

    # Statements. Each returns what decides whether those after it are skipped.

    def _resume(self, body: list[ast.stmt], line: int, innermost: bool) -> Taint:
        for at, node in enumerate(body):
            if not covers([node], line):
                continue
            skips = CLEAN
            if isinstance(node, ast.For | ast.While):
                self._job_loops.add(node)
            if inner := next((each for each in blocks_of(node) if covers(each, line)), None):
                is_loop = isinstance(node, ast.For | ast.While)
                self._loops += [node] * is_loop
                skips = self._resume(inner, line, innermost)
                if isinstance(node, ast.For | ast.While):
                    self._loops.pop()
                    skips = self._loop(node, CLEAN, at_least_once=False)
            elif innermost:
                self._resume_at_batch(node)
            else:
                skips = self._statement(node, CLEAN)
                self._returning = {}
            return skips | self._block(body[at + 1 :], skips)
        return CLEAN

    def _resume_at_batch(self, node: ast.stmt) -> None:
        source = node.iter if isinstance(node, ast.For) else node
        for name in names_in(source):
            if isinstance(self._scope.values.get(name), Iterator):
                self.tainted.pop(name, None)  # It is the job's own.
        if not isinstance(node, ast.For):
            self._statement(node, CLEAN)
        elif not self._ended:
            beside = names_in(node.target) if isinstance(node.target, ast.Tuple) else set()
            kept = {n: self._sources[n] for n in beside if self._begun and n in self._sources}
            self.counted.update(*kept.values())
            self._loop(node, CLEAN, kept=kept)

    def _block(self, body: list[ast.stmt], control: Taint) -> Taint:
        skips = CLEAN
        for node in body:
            skips |= self._statement(node, control | skips)
        return skips

    def _statement(self, node: ast.stmt, control: Taint) -> Taint:
        self._budget -= 1
        if self._budget < 0:
            return CLEAN
        match node:
            case ast.Assign(targets, value):
                taint, held = self._taint(value, control) | control, self._value(value)
                for target in targets:
                    self._assign(target, taint, held, control)
            case ast.AnnAssign(target, _, value) if value is not None:
                self._assign(target, self._taint(value, control) | control, UNKNOWN, control)
            case ast.AugAssign(target, _, value):
                taint = self._taint(target, control) | self._taint(value, control) | control
                held = self._value(target)
                if _is_state(held):
                    self._use(taint, node)
                self._assign(target, taint, held, control)
            case ast.FunctionDef(name):
                self._assign(ast.Name(name), control, node, control)
            case ast.If(test, body, orelse):
                if (known := fold(test, self._value)) is not UNKNOWN:
                    return self._block(body if known else orelse, control)
                return self._either([body, orelse], control | self._taint(test, control))
            case ast.For() | ast.While():
                return self._loop(node, control)
            case ast.With() | ast.Try():
                return CLEAN.union(*(self._block(each, control) for each in blocks_of(node)))
            case ast.Return(value):
                self._scope.returned |= control | self._taint(value, control)
                if not self._calls and self._job_loops.intersection(self._loops):
                    self._use(control, node)
                return control
            case ast.Break():
                if self._loops and self._loops[-1] in self._job_loops:
                    self._use(control, node)
                return control
            case ast.Continue():
                return control
            case ast.Expr(value):
                self._taint(value, control)
        return CLEAN

    def _either(self, branches: list[list[ast.stmt]], control: Taint) -> Taint:
        before, after, skips = self.tainted, dict[Key, Taint](), CLEAN
        for branch in branches:
            self.tainted = dict(before)
            skips |= self._block(branch, control)
            after = _merged(after, self.tainted)
        self.tainted = after
        return skips

    def _loop(
        self,
        node: ast.For | ast.While,
        control: Taint,
        at_least_once: bool = True,
        kept: dict[Any, Taint] | None = None,
    ) -> Taint:
        self._loops.append(node)
        after = {} if at_least_once else dict(self.tainted)
        for _ in range(2):  # The second round sees what the first one carries over.
            if isinstance(node, ast.While):
                taint = self._taint(node.test, control)
                if node in self._job_loops:
                    self._use(taint, node)
            else:
                taint = CLEAN if kept is not None else self._taint(node.iter, control)
                parts = (self._value(each) for each in ast.walk(node.iter))
                held = STATE if any(map(_is_state, parts)) else UNKNOWN
                self._assign(node.target, taint | control, held, control)
                self.tainted |= kept or {}
            self._block(node.body, control | taint)
            after = _merged(after, self.tainted)
        self.tainted = after
        self._loops.pop()
        return CLEAN

    def _assign(self, target: ast.expr, taint: Taint, held: Any, control: Taint) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            for each in target.elts:
                self._assign(each, taint, STATE if held is STATE else UNKNOWN, control)
            return
        key = self._key(target)
        if isinstance(target, ast.Name):
            self._scope.values[target.id] = UNKNOWN if type(held) in SCALARS else held
        elif isinstance(target, ast.Attribute | ast.Subscript):
            if _is_state(self._value(target.value)):
                self._use(taint, target)
            if key in self.data:
                self._use(self._sources.get(key, CLEAN), target)
            if key is None:
                self._spread(target.value, taint)
        if key is not None:
            self.accumulated |= taint & self._sources.get(key, CLEAN)
            self.tainted[key] = taint
            self._varying.add(key)

    def _spread(self, container: ast.expr, taint: Taint) -> None:
        if (key := self._key(container)) is not None and not _is_state(self._value(container)):
            self.tainted[key] = self.tainted.get(key, CLEAN) | taint
            self.accumulated |= self.tainted[key] & self._sources.get(key, CLEAN)

    def _use(self, taint: Taint, node: ast.expr | ast.stmt, trains: bool = True) -> None:
        for name in taint:
            if name not in self.uses or trains > self.uses[name].trains:
                self.uses[name] = Use(f"{Path(self._scope.file).name}:{node.lineno}", trains)

    # Expressions.

    def _key(self, node: ast.AST) -> Key | None:
        match node:
            case ast.Name(name):
                return name
            case ast.Attribute(owner, part) | ast.Subscript(owner, ast.Constant(part)):
                held = self._value(owner)
                return None if held is UNKNOWN or held is STATE else (id(held), part)
        return None

    def _value(self, node: ast.AST) -> Any:
        """A number or a flag is known only if the script is not seen to change it."""
        held = self._present_value(node)
        return UNKNOWN if type(held) in SCALARS and self._key(node) in self._varying else held

    def _present_value(self, node: ast.AST) -> Any:
        match node:
            case ast.Name(name):
                return self._scope.values.get(name, UNKNOWN)
            case ast.Lambda():
                return node
            case ast.Attribute(owner, name):
                return _attribute(self._value(owner), name)
            case ast.Subscript(owner, index):
                held = self._value(owner)
                if type(held) in (dict, list, tuple):
                    with suppress(LookupError, TypeError):
                        if isinstance(index, ast.Constant):
                            return held[index.value]
                return STATE if _is_state(held) else UNKNOWN
        return UNKNOWN

    def _taint(self, node: ast.AST | None, control: Taint, whole: bool = True) -> Taint:
        match node:
            case None:
                return CLEAN
            case ast.BoolOp() | ast.BinOp() if fold(node, self._value) is not UNKNOWN:
                return CLEAN
            case ast.Call():
                return self._call(node, control)
            case ast.Lambda():
                return self._enter(node, [], {}, CLEAN)
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                return self._comprehension(node, control)
            case ast.Name() | ast.Attribute() | ast.Subscript(_, ast.Constant()):
                key, held = self._key(node), self._value(node)
                taint = CLEAN if key is None else self.tainted.get(key, CLEAN)
                if not isinstance(node, ast.Name):
                    taint |= self._taint(node.value, control, whole=False)
                if whole and isinstance(held, dict | list | tuple):
                    parts = (v for k, v in self.tainted.items() if k[0] == id(held))
                    taint = taint.union(*parts)
                return taint
        return CLEAN.union(*(self._taint(each, control) for each in ast.iter_child_nodes(node)))

    def _comprehension(self, node: Any, control: Taint) -> Taint:
        tainted, values, taint = dict(self.tainted), dict(self._scope.values), CLEAN
        for each in node.generators:
            taint |= self._taint(each.iter, control)
            self._assign(each.target, taint, UNKNOWN, control)
        taint = taint.union(*(self._taint(each, control) for each in ast.iter_child_nodes(node)))
        self.tainted, self._scope.values = tainted, values
        return taint

    def _call(self, node: ast.Call, control: Taint) -> Taint:
        def both(each: ast.expr) -> tuple[Taint, Any]:
            return self._taint(each, control), self._value(each)

        given = [both(each) for each in node.args]
        named = {each.arg or "": both(each.value) for each in node.keywords}
        everything = [*given, *named.values()]
        taint = CLEAN.union(*(each for each, _ in everything))
        callee = self._value(node.func)
        if source_of(callee) is not None and not isinstance(callee, nn.Module):
            own = CLEAN if isinstance(node.func, ast.Lambda) else self._taint(node.func, control)
            return own | self._enter(callee, given, named, control | own)
        taint |= self._taint(node.func, control) | self._enter(callee, given, named, control)
        name = getattr(node.func, "attr", getattr(node.func, "id", ""))
        receiver = self._value(node.func.value) if isinstance(node.func, ast.Attribute) else None
        if any(each.__module__ == "ddpctl._job" for each in type(receiver).__mro__):
            return self._call_to_job(node, name, [each for _, each in everything], taint, control)
        if name in ("append", "extend") and isinstance(node.func, ast.Attribute):
            self._spread(node.func.value, taint | control)
        if (name in MUTATORS and _is_state(receiver)) or (
            name.endswith("_") and any(_is_state(self._value(each)) for each in ast.walk(node))
        ):
            self._use(taint | control, node)
        return taint

    def _call_to_job(
        self, node: ast.Call, name: str, arguments: list[Any], taint: Taint, control: Taint
    ) -> Taint:
        if name == "backward":
            read = (self._enter(each, [], {}, CLEAN) for each in arguments)
            self._use(taint.union(control, *read), node)
        elif name == "save":
            self._use(control, node, trains=False)
        return CLEAN

    def _enter(
        self,
        callee: Any,
        given: list[tuple[Taint, Any]],
        named: dict[str, tuple[Taint, Any]],
        control: Taint,
    ) -> Taint:
        """What the result of one of the script's own functions depends on."""
        if isinstance(callee, nn.Module):
            parts = {type(each): each for each in callee.modules()}.values()
            forwards = (MethodType(type(each).forward, each) for each in parts)
            return CLEAN.union(*(self._enter(each, [], {}, CLEAN) for each in forwards))
        source = source_of(callee)
        if source is None or source[0] in self._calls or len(self._calls) == MAX_CALL_DEPTH:
            return CLEAN
        node, function, bound = source
        if node in self._returning:
            return self._returning[node]
        outer, own = self._scope, locals_of(node)
        shadowed = {name: self.tainted.pop(name) for name in own if name in self.tainted}
        if function is None:
            self._scope = Scope(outer.file, dict(outer.values))
        else:
            self._scope = Scope(function.__code__.co_filename, variables_of(function))
        positional = [each.arg for each in (*node.args.posonlyargs, *node.args.args)]
        arguments = dict(
            zip(positional, [*((CLEAN, each) for each in bound), *given], strict=False)
        )
        for name in own:
            self.tainted[name], self._scope.values[name] = (arguments | named).get(
                name, (CLEAN, UNKNOWN)
            )
        self._calls.append(node)
        self._loops.append(None)
        if isinstance(node, ast.Lambda):
            self._scope.returned = self._taint(node.body, control)
        else:
            self._block(node.body, control)
        self._loops.pop()
        self._calls.pop()
        returned, self._scope = self._scope.returned, outer
        self.tainted = {k: v for k, v in self.tainted.items() if k not in own} | shadowed
        return returned


def _is_state(value: Any) -> bool:
    if type(value) in (list, tuple, dict) and value:  # Such as a list of optimizers.
        value = next(iter(value.values() if type(value) is dict else value))
    return value is STATE or issubclass(type(value), (*KINDS, nn.Parameter))


def _attribute(owner: Any, name: str) -> Any:
    if owner is UNKNOWN or owner is STATE:
        return owner
    found: Any = inspect.getattr_static(owner, name, UNKNOWN)
    is_method = found is getattr(type(owner), name, None)
    if is_method and isinstance(found, FunctionType) and not is_library(found.__code__):
        return MethodType(found, owner)
    if issubclass(type(owner), (*KINDS, nn.Parameter)):
        return STATE
    return UNKNOWN if isinstance(found, property) else found


def _merged(left: dict[Key, Taint], right: dict[Key, Taint]) -> dict[Key, Taint]:
    return left | {key: taint | left.get(key, CLEAN) for key, taint in right.items()}

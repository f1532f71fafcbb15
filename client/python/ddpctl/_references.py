"""Finds the objects that a script's functions and variables refer to."""

import inspect
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

Named = tuple[str, Any]

# Longer containers hold data. With these limits, a search takes milliseconds.
MAX_ITEMS, MAX_OBJECTS = 256, 5000
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib")),
    str(Path(__file__).parent),
    "<frozen ",
)
_PLAIN = (int, float, str, bytes, type(None), torch.Tensor, ModuleType, type)


def is_library(code: CodeType) -> bool:
    return code.co_filename.startswith(_LIBRARIES)


def variables_of(function: Any) -> dict[str, Any]:
    """The globals and the enclosing variables that a function of the script's own names."""
    if isinstance(function, partial):
        return variables_of(function.func) | dict(_items("", function.args)) | function.keywords
    if isinstance(function, MethodType):
        return variables_of(function.__func__) | {"self": function.__self__}
    if not isinstance(function, FunctionType):
        return {}
    code, variables = function.__code__, {}
    if not is_library(code):
        variables = {
            name: function.__globals__[name]
            for name in _names(code)
            if name in function.__globals__
        }
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is not yet assigned.
            variables[name] = cell.cell_contents
    return variables | dict(_items("default", function.__defaults__ or ()))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def script_frames() -> list[FrameType]:
    """The script's functions that are running now, the innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and is_library(frame.f_code):
        frame = frame.f_back
    frames = []
    while frame is not None and not is_library(frame.f_code):
        frames.append(frame)
        frame = frame.f_back
    return frames


def script_variables() -> list[Named]:
    """Another process gets the same names."""
    found: dict[str, Any] = {}
    for frame in script_frames():
        if frame.f_locals is not frame.f_globals:
            found |= {
                f"{frame.f_code.co_name}.{name}": each for name, each in frame.f_locals.items()
            }
        # A notebook keeps its cells' results under names such as _7.
        found |= {name: each for name, each in frame.f_globals.items() if not name.startswith("_")}
    return [(name, each) for name, each in found.items() if not inspect.isroutine(each)]


def search(roots: Iterable[Named], kinds: Any, depth: int) -> Iterator[Named]:
    """Objects of these kinds, each under every path that leads to it, the shortest first."""
    queue, seen = deque((name, each, 0) for name, each in roots), set[int]()
    while queue and len(seen) < MAX_OBJECTS:
        path, each, distance = queue.popleft()
        kind = type(each)  # isinstance would wake a lazy proxy.
        if issubclass(kind, kinds):
            yield path, each
        elif distance < depth and not issubclass(kind, _PLAIN) and id(each) not in seen:
            seen.add(id(each))
            queue.extend((*child, distance + 1) for child in _children(path, each))


def _children(path: str, each: Any) -> Iterable[Named]:
    kind = type(each)
    if issubclass(kind, list | tuple | dict):
        return _items(path, each)
    if issubclass(kind, FunctionType | MethodType | partial):
        return variables_of(each).items()
    if kind.__module__.startswith("ddpctl."):
        return ()
    return [(f"{path}.{name}", value) for name, value in attributes_of(each).items()]


def attributes_of(each: Any) -> dict[str, Any]:
    """With those of its classes, if they are the script's."""
    attributes: dict[str, Any] = {}
    for owner in reversed(type(each).__mro__):
        source = getattr(sys.modules.get(owner.__module__), "__file__", None) or ""
        if owner.__module__ == "__main__" or (source and not source.startswith(_LIBRARIES)):
            attributes |= vars(owner)
    with suppress(AttributeError):
        attributes |= object.__getattribute__(each, "__dict__")
    return attributes


def _items(path: str, container: Any) -> list[Named]:
    if len(container) > MAX_ITEMS:
        return []
    pairs = container.items() if isinstance(container, dict) else enumerate(container)
    return [(f"{path}[{key!r}]", item) for key, item in pairs if isinstance(key, str | int)]


def modules_of(function: Any) -> list[torch.nn.Module]:
    """Those that a function can reach."""
    return [each for _, each in search([("", function)], torch.nn.Module, depth=4)]


def name_of(function: Any) -> str:
    code = code_of(function)
    if not isinstance(code, CodeType):
        return f"the {type(function).__name__}"
    name = "the lambda" if code.co_name == "<lambda>" else code.co_name
    return f"{name} ({Path(code.co_filename).name}:{code.co_firstlineno})"


def code_of(function: Any) -> object:
    """It stays the same when a script makes its lambda anew in each step."""
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__code__", type(function))

"""The modules, optimizers, schedulers and scalers that a script has beside those that it gave.

They are found through the script's variables, whose names are the same in a process that joins or
resumes.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ddpctl._core import Error
from ddpctl._references import Named, script_variables, search
from ddpctl._snapshot import to_bytes
from ddpctl._tensors import digest_of, is_dense

KINDS = (nn.Module, Optimizer, LRScheduler, torch.amp.GradScaler)
# A module of more bytes, such as a frozen teacher, is saved only once it has changed.
LARGE = 1 << 28


class Companions:
    def __init__(
        self, model: nn.Module, given: list[Any], tracked: list[Any], roots: Sequence[Named]
    ) -> None:
        """It searches `roots` as well as the script's variables."""
        self._roots = roots
        self._model, self._given, self._tracked = model, given, tracked
        self.problems: list[str] = []  # For the job to warn of.
        modules = [
            ("", model),
            *((names[0], each) for names, each in self.find() if isinstance(each, nn.Module)),
        ]
        self._first_settings = {name: _settings(each) for name, each in modules}
        self._first_digests = {
            name: digest_of(tensors.items())
            for name, each in modules[1:]
            if _is_large(tensors := self._tensors(each))
        }

    def find(self) -> list[tuple[list[str], Any]]:
        """Each with its names. Schedulers come last, as they are loaded after their optimizers."""
        known = {id(each) for each in (*self._model.modules(), *self._given, *self._tracked)}
        found: dict[int, tuple[list[str], Any]] = {}
        for name, each in search([*script_variables(), *self._roots], KINDS, depth=2):
            is_wrapper = (
                isinstance(each, Optimizer) and id(getattr(each, "optimizer", None)) in known
            )
            if id(each) not in known and not is_wrapper:
                found.setdefault(id(each), ([], each))[0].append(name)
        return sorted(found.values(), key=lambda pair: isinstance(pair[1], LRScheduler))

    def state(self) -> dict[str, Any]:
        return {"settings": self._changed_settings("", self._model), "found": list(self._states())}

    def _states(self) -> Iterator[dict[str, Any]]:
        for names, each in self.find():
            entry = {"names": names, "kind": type(each).__name__}
            if isinstance(each, nn.Module):
                tensors, first = self._tensors(each), self._first_digests.get(names[0])
                if first is not None and first == digest_of(tensors.items()):
                    tensors = {}
                yield entry | {"state": tensors, "settings": self._changed_settings(names[0], each)}
                continue
            try:
                to_bytes(state := each.state_dict(), names[0])
            except Error as error:
                self.problems.append(f"{names[0]} would be lost with a worker: {error}")
            else:
                yield entry | {"state": state}

    def load(self, state: dict[str, Any], complete: bool) -> None:
        """With `complete`, the script is where the state was saved, and should have them all."""
        _apply_settings(self._model, state["settings"])
        found = {(name, type(each).__name__): each for names, each in self.find() for name in names}
        for entry in state["found"]:
            keys = ((name, entry["kind"]) for name in entry["names"])
            each = next((found[key] for key in keys if key in found), None)
            if not (each is not None and _load(each, entry)) and complete and entry["state"]:
                self.problems.append(
                    f"{entry['names'][0]} (a {entry['kind']}) is lost: a process that joins or "
                    "resumes skips the code that made it. Create it before the loop, and copy "
                    "into it later."
                )

    def _tensors(self, module: nn.Module) -> dict[str, torch.Tensor]:
        """Without the job's own, which a wrapper such as a compiled model shares."""
        own = {id(each) for each in self._model.state_dict(keep_vars=True).values()}
        return {
            name: each.detach()
            for name, each in module.state_dict(keep_vars=True).items()
            if is_dense(each) and id(each) not in own
        }

    def _changed_settings(self, name: str, module: nn.Module) -> dict[str, Any]:
        """Only what the script changed as it ran, so that an edited script keeps its values."""
        first = self._first_settings.get(name, {})
        return {key: value for key, value in _settings(module).items() if first.get(key) != value}


def _load(target: Any, entry: dict[str, Any]) -> bool:
    try:
        if not isinstance(target, nn.Module):
            target.load_state_dict(entry["state"])
            return True
        tensors = target.state_dict()
        for name, saved in entry["state"].items():
            tensors[name].copy_(saved)
    except (KeyError, RuntimeError, ValueError):  # Under that name there is now another thing.
        return False
    _apply_settings(target, entry["settings"])
    return True


def _is_large(tensors: dict[str, torch.Tensor]) -> bool:
    return sum(each.nbytes for each in tensors.values()) > LARGE


def _settings(module: nn.Module) -> dict[str, Any]:
    """Plain attributes, such as a dropout's rate or a loss's label smoothing."""
    return {
        f"{path}.{name}": value
        for path, each in module.named_modules()
        for name, value in vars(each).items()
        if type(value) in (bool, int, float, str) and not name.startswith("_")
    }


def _apply_settings(module: nn.Module, settings: dict[str, Any]) -> None:
    modules = dict(module.named_modules())
    for key, value in settings.items():
        path, _, name = key.rpartition(".")
        if path in modules:
            setattr(modules[path], name, value)

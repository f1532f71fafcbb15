"""The user's models and optimizers, as one rank has them."""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ddpctl._companions import Companions
from ddpctl._core import Error
from ddpctl._references import Named
from ddpctl._tensors import (
    describe,
    digest_of,
    is_dense,
    plain_tensors,
    storage_of,
    tensors_in,
    widened,
)

Models = nn.Module | Iterable[nn.Module] | Mapping[str, nn.Module]
Optimizers = Optimizer | Iterable[Optimizer]


class Replica:
    def __init__(
        self,
        model: nn.Module,
        optimizers: Optimizers,
        device: torch.device,
        moves_parameters: bool,
        roots: Sequence[Named] = (),
    ) -> None:
        """Unless it `moves_parameters`, they stay where they are until `make_whole`."""
        self.model, self.device = model, device
        self.sharded: str | None = None  # As Job's `shard`.
        self.hides_shards = False
        self.optimizers = [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers)
        self.tracked: list[Any] = []
        self.written = ""  # What to say, once a forward pass has written to a parameter.
        if moves_parameters:
            self._move()
        for buffer in self.model.buffers():
            buffer.data = buffer.data.to(device)

        named: dict[torch.Tensor, str] = {
            tensor: name for name, tensor in self.model.named_parameters()
        }
        self._loose = {
            f"optimizer.{number}": tensor
            for number, tensor in enumerate(dict.fromkeys(self._optimized()))
            if tensor not in named
        }
        self.shardable = len(named)  # The model's own parameters come first.
        named |= {tensor: name for name, tensor in self._loose.items()}
        self.parameters, self.names = list(named), list(named.values())
        self._find_layouts()
        self.trained_at_first = [each.requires_grad for each in self.parameters]
        aliases = defaultdict(list)
        for name, each in self.model.state_dict(keep_vars=True).items():
            aliases[id(each)].append(name)
        self.aliases = [aliases[id(each)] for each in self.parameters]  # Tied ones have several.
        self._optimized_count = len(self._optimized())
        # By their owners, as a forward pass may put another tensor in a buffer's place.
        saved = self.model.state_dict()
        owners = (name.rpartition(".") for name, _ in self.model.named_buffers() if name in saved)
        self.buffers = [(self.model.get_submodule(path), name) for path, _, name in owners]
        self.companions = Companions(self.model, self.optimizers, self.tracked, roots)

    def _move(self) -> None:
        if any(parameter.device != self.device for parameter in self.model.parameters()):
            self.model.to(self.device)
            for optimizer in self.optimizers:
                optimizer.load_state_dict(optimizer.state_dict())  # That moves its state too.

    def make_whole(self) -> None:
        """Gives every parameter memory on the device."""
        for parameter, like in zip(self.parameters, self.layouts, strict=True):
            if parameter.untyped_storage().nbytes() < like.nbytes:
                parameter.data = torch.zeros_like(like, device=parameter.device)
        self._move()

    @contextmanager
    def _without_shards(self, hides: bool) -> Iterator[None]:
        """The optimizers then seem to have no state for the model's parameters."""
        shardable = set(self.parameters[: self.shardable * hides])
        hidden = [
            {key: each.state.pop(key) for key in shardable & each.state.keys()}
            for each in self.optimizers
        ]
        self.hides_shards = True
        try:
            yield
        finally:
            self.hides_shards = False
            for optimizer, states in zip(self.optimizers, hidden, strict=True):
                optimizer.state.update(states)

    def _find_layouts(self) -> None:
        """Tensors without values, with the forms of the gradients and of their sums."""
        self._forms = [(each.dtype, each.shape, each.stride()) for each in self.parameters]
        self.layouts = [torch.empty_like(each.detach(), device="meta") for each in self.parameters]
        self.sum_layouts = list(map(widened, self.layouts))

    def _optimized(self) -> list[torch.Tensor]:
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        return [tensor for group in groups for tensor in group["params"]]

    def tensors(self) -> dict[str, torch.Tensor]:
        saved = self.model.state_dict()
        return {key: each for key, each in saved.items() if torch.is_tensor(each)} | self._loose

    def replicated_tensors(self) -> dict[str, torch.Tensor]:
        apart = (
            {name for names in self.aliases for name in names}
            if self.sharded == "weights"
            else set()
        )
        return {name: each for name, each in self.tensors().items() if name not in apart}

    def describe(self) -> dict[str, str]:
        described = {f"tensor {name}": describe(each) for name, each in self.tensors().items()}
        return described | {"the number of tensors": str(len(described))}

    def describe_layout(self) -> dict[str, str]:
        return {
            f"the layout of {name}": f"strides {each.stride()}, trained={each.requires_grad}"
            for name, each in zip(self.names, self.parameters, strict=True)
        }

    def digest(self) -> str:
        return digest_of(sorted(self.tensors().items()))

    def check_parameters(self) -> None:
        if self._forms != [(each.dtype, each.shape, each.stride()) for each in self.parameters]:
            self._find_layouts()  # The script has converted the model.
        optimized = self._optimized()
        if len(optimized) != self._optimized_count and set(optimized) - set(self.parameters):
            raise Error(
                "an optimizer has a parameter that did not exist when the job was created. Create "
                "it first, and keep it frozen until it is needed."
            )

    def watch_parameters(self, by_value: bool) -> Callable[[], str | None]:
        """Returns what will name a parameter that has been written to. Only a comparison of the
        values sees a write through `.data`."""

        def marks() -> list[object]:
            with plain_tensors():
                if by_value:  # A placeholder has nothing to compare.
                    return [
                        0 not in each.stride() and digest_of([("", each)])
                        for each in self.parameters
                    ]
                return [each._version for each in self.parameters]

        before = marks()

        def written() -> str | None:
            if (after := marks()) == before:
                return None
            return next(
                name for name, a, b in zip(self.names, before, after, strict=True) if a != b
            )

        return written

    def keeps(self, thing: Any) -> bool:
        """Whether it is part of the state."""
        return any(thing is each for each in self.tracked) or any(
            thing is each for _, each in self.companions.find()
        )

    def storages(self) -> set[int]:
        """Those of the tensors in `state`, by their addresses."""
        owners: list[Any] = [self.model, *self.optimizers, *self.tracked]
        owners += [each for _, each in self.companions.find()]
        with self._without_shards(bool(self.sharded)):
            states = [each if isinstance(each, dict) else each.state_dict() for each in owners]
        states += [list(each.state.values()) for each in self.optimizers]
        gradients = [each.grad for each in self.parameters]
        return set(map(storage_of, tensors_in([states, self.parameters, gradients])))

    def strangers(self) -> list[str]:
        """Optimizers that the job was not given, with gradients that it does not sum."""
        own = set(self.parameters)
        return [
            names[0]
            for names, each in self.companions.find()
            if isinstance(each, Optimizer)
            and any(
                p.grad is not None and p not in own
                for group in each.param_groups
                for p in group["params"]
            )
        ]

    def check_schedulers(self) -> None:
        """One that is neither tracked nor found would start over on a worker that joins."""
        known = [*self.tracked, *(each for _, each in self.companions.find())]
        for each in known:
            known += getattr(each, "_schedulers", [])
        for found in gc.get_objects():
            if (
                issubclass(type(found), LRScheduler)
                and getattr(found, "optimizer", None) in self.optimizers
                and not any(found is each for each in known)
            ):
                raise Error(
                    f"the optimizer has a {type(found).__name__}, which would be lost with a "
                    "worker. Call job.track(scheduler) before the loop."
                )

    def groups(self) -> list[list[list[int | None]]]:
        places = {each: at for at, each in enumerate(self.parameters)}
        return [
            [[places.get(each) for each in group["params"]] for group in optimizer.param_groups]
            for optimizer in self.optimizers
        ]

    def state(self, with_gradients: bool, without: str | None) -> dict[str, Any]:
        """Without what that mode keeps in shards. True then stands for a gradient."""
        gradients: list[Any] = [each.grad if with_gradients else None for each in self.parameters]
        gradients = [
            _rows_of(each) if getattr(each, "is_sparse", False) else each for each in gradients
        ]
        weights = dict(self.model.state_dict())
        for at in range(self.shardable) if without == "weights" else ():
            gradients[at] = gradients[at] is not None or None
            for name in self.aliases[at]:
                del weights[name]
        with self._without_shards(bool(without)):
            optimizers = [optimizer.state_dict() for optimizer in self.optimizers]
        tracked = [each if isinstance(each, dict) else each.state_dict() for each in self.tracked]
        return {
            "companions": self.companions.state(),
            "groups": self.groups(),
            "model": weights,
            "loose": self._loose,
            "optimizers": optimizers,
            "tracked": tracked,
            "tracked_on_device": [each.device.type != "cpu" for each in tensors_in(tracked)],
            "training": [module.training for module in self.model.modules()],
            "trained": [each.requires_grad for each in self.parameters],
            "gradients": gradients,
        }

    def ending(self) -> dict[str, Any]:
        """What a script may still use once its job is over."""
        return {"tensors": self.replicated_tensors(), "companions": self.companions.state()}

    def load_ending(self, ending: dict[str, Any]) -> None:
        for name, tensor in self.tensors().items():
            if describe(tensor) == describe(ending["tensors"].get(name, torch.empty(0))):
                tensor.detach().copy_(ending["tensors"][name])
        self.companions.load(ending["companions"], complete=False)

    def load(self, state: dict[str, Any], complete: bool) -> None:
        """Unless `complete`, the script has yet to come to where the state was saved."""
        weights = self.model.state_dict()  # It carries the modules' versions.
        weights.update(state["model"])
        for name in weights.keys() - state["model"].keys() if self.sharded == "weights" else ():
            del weights[name]
        self.model.load_state_dict(weights, strict=self.sharded != "weights")
        for name, tensor in self._loose.items():
            tensor.data.copy_(state["loose"][name])
        for number, (optimizer, saved) in enumerate(
            zip(self.optimizers, state["optimizers"], strict=True)
        ):
            if complete and "groups" in state:
                for group in state["groups"][number][len(optimizer.param_groups) :]:
                    optimizer.add_param_group({"params": [self.parameters[at] for at in group]})
            if complete or len(optimizer.param_groups) == len(saved["param_groups"]):
                with self._without_shards(bool(self.sharded)):
                    optimizer.load_state_dict(saved)
        if "companions" in state:
            self.companions.load(state["companions"], complete)
        self._load_tracked(state["tracked"], state.get("tracked_on_device", []))
        for module, training in zip(self.model.modules(), state["training"], strict=False):
            module.training = training
        flags = zip(self.parameters, state["trained"], state["gradients"], strict=True)
        for parameter, trained, gradient in flags:
            parameter.requires_grad_(trained)
            if gradient is True:
                continue
            if isinstance(gradient, tuple):
                rows, values = gradient
                gradient = torch.sparse_coo_tensor(
                    rows, values, parameter.shape, check_invariants=True
                ).coalesce()
            parameter.grad = None if gradient is None else gradient.to(parameter.device)

    def _load_tracked(self, states: list[Any], on_device: list[bool]) -> None:
        for tensor, moves in zip(tensors_in(states), on_device, strict=False):
            tensor.data = tensor.to(self.device if moves else "cpu")
        # The script may not have come to all of its calls to track yet.
        for each, saved in zip(self.tracked, states, strict=False):
            if not isinstance(each, dict):
                each.load_state_dict(saved)
                continue
            # An optimizer or another variable may refer to the same tensor.
            for key in saved.keys() & each.keys():
                own = each[key]
                is_trained = is_dense(own) and own.requires_grad and own.is_leaf
                if is_trained and is_dense(saved[key]) and describe(own) == describe(saved[key]):
                    own.detach().copy_(saved[key])
                    saved[key] = own
            each.clear()
            each.update(saved)


def _rows_of(sparse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    sparse = sparse.coalesce()
    return sparse.indices(), sparse.values()


def as_one(models: Models) -> nn.Module:
    if isinstance(models, Mapping):
        models = nn.ModuleDict(models)
    elif not isinstance(models, nn.Module):
        models = nn.ModuleList(models)
    for name, module in models.named_modules():
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            raise Error(
                f"{name or 'the model'} is a {type(module).__name__}. Give the plain model."
            )
    for name, parameter in models.named_parameters():
        if isinstance(parameter, nn.UninitializedParameter):
            raise Error(f"{name} has no shape yet. Run the model once before creating the job.")
    return models

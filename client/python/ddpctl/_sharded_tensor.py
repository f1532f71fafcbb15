"""Parameters and gradients that only one rank has, but that a script can use on all of them.

Within a function that the job calls, a rank borrows the weights that it needs. Anywhere else, all
ranks run the same line. The owner then does an update in place by itself, or shares a norm, and for
all else sends the tensor to the others.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils import _foreach_utils

from ddpctl._combined import gather_outputs
from ddpctl._core import Error
from ddpctl._lending import Lending, OnGradient
from ddpctl._shards import Shards
from ddpctl._tensors import describe, plain_tensors
from ddpctl._transports import Transports

Call = tuple[Any, tuple[Any, ...], dict[str, Any]]

_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag"}  # All other properties need none.
_FORM = {
    *("size", "dim", "numel", "nelement", "element_size", "__len__", "__hash__", "get_device"),
    *("is_floating_point", "is_complex", "is_inference", "requires_grad_", "detach_"),
    *("register_hook", "register_post_accumulate_grad_hook", "_has_compatible_shallow_copy_type"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"),
}
_LAYOUT = {"stride", "is_contiguous"}
_UPDATES = {"add_", "sub_", "mul_", "div_", "lerp_", "zero_", "fill_", "copy_", "nan_to_num_"}
_UPDATES |= {"clamp_", "clamp_min_", "clamp_max_", "clip_"}
_NORMS = {"norm", "linalg_vector_norm", "linalg_norm"}


class Sharded(torch.Tensor):
    weights: "ShardedWeights"
    at: int
    is_gradient: bool

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        name, named = function.__name__, named or {}
        if name in ("__get__", "__set__"):
            name = f"{function.__self__.__name__}{'=' * (name == '__set__')}"
            is_form = name.rstrip("=") not in _VALUES
        else:
            is_form = name in _FORM
        with plain_tensors():
            if is_form:
                return function(*arguments, **named)
            found = list(_sharded_in([*arguments, *named.values()]))
            return found[0].weights.call(name, (function, arguments, named), found)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{self.weights.name_of(self)}: {describe(self)}, sharded"

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        whole = self.detach().clone()
        return nn.Parameter(whole, self.requires_grad) if isinstance(self, nn.Parameter) else whole

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


class ShardedParameter(Sharded, nn.Parameter):
    pass


# So that clipping takes all norms in one call, and with the kernels that it otherwise takes.
_foreach_utils._foreach_supported_types.append(Sharded)


class ShardedWeights:
    def __init__(self, shards: Shards, transports: Transports) -> None:
        self._shards, self._session = shards, shards.session
        self._parameters = shards.replica.parameters
        self.lending = Lending(shards, transports)
        shards.mark_gradient = lambda tensor, at: self._mark(tensor.detach(), at, is_gradient=True)
        for at in shards.places:
            self._mark(self._parameters[at], at, is_gradient=False)

    def remove(self) -> None:
        """Only on a rank that has all of them."""
        with plain_tensors():
            for at in self._shards.places:
                parameter = self._parameters[at]
                parameter.__class__ = nn.Parameter
                parameter.grad = None if parameter.grad is None else parameter.grad.detach()
                for name in ("weights", "at", "is_gradient"):
                    delattr(parameter, name)

    def _mark(self, tensor: Any, at: int, is_gradient: bool) -> Any:
        tensor.__class__ = ShardedParameter if isinstance(tensor, nn.Parameter) else Sharded
        tensor.weights, tensor.at, tensor.is_gradient = self, at, is_gradient
        return tensor

    def name_of(self, tensor: Sharded) -> str:
        return f"{'the gradient of ' * tensor.is_gradient}{self._shards.replica.names[tensor.at]}"

    @contextmanager
    def lent(self, activity: str, on_gradient: OnGradient | None = None) -> Iterator[Lending]:
        """Within an attempt. Each rank may run whatever it likes in there."""
        self._check_not_finished("the model")
        if not self._session.is_alone:
            self._shards.settle()
        with self.lending.open(activity, on_gradient):
            yield self.lending

    def for_inference(self) -> AbstractContextManager[Any]:
        return self.lent("job.evaluate or job.predict")

    def on_first_rank(self, tensor: Any) -> Any:
        """Within an attempt, after `Shards.settle`. Others get something of no use."""
        if not isinstance(tensor, Sharded):
            return tensor
        with plain_tensors():
            return self._shards.fetch(tensor.at, self._own(tensor), everywhere=False)

    def call(self, name: str, call: Call, found: list[Sharded]) -> Any:
        function, arguments, named = call
        first = found[0]
        if name in _LAYOUT:
            return function(self._shards.replica.layouts[first.at], *arguments[1:], **named)
        if self.lending.is_open:
            self.lending.require([each.at for each in found])
            return _run(call, self._as_borrowed)
        if name in ("data", "detach"):
            alias = first.detach() if first.is_gradient else self._shards.placeholder(first.at)
            return self._mark(alias, first.at, first.is_gradient)
        self._check_not_finished(self.name_of(first))
        self._shards.before_change()
        if name == "data=":
            return self._assign(*arguments)
        if name == "_amp_foreach_non_finite_check_and_unscale_":
            return self._unscale(*arguments)
        calls = _one_by_one(call) if name.startswith("_foreach_") else [call]
        name, subjects = name.removeprefix("_foreach_"), list(map(_subject_of, calls))
        if name in _UPDATES and None not in subjects:
            self._run_own(call, calls, subjects)
            return arguments[0]
        if name in _NORMS and None not in subjects:
            norms = self._share(
                f"the norm of {self.name_of(first)}",
                lambda: self._run_own(call, calls, subjects),
                len(calls),
            )
            return norms[0] if calls[0] is call else norms
        return _run(call, self._whole)

    def _check_not_finished(self, name: str) -> None:
        if self._session.is_finished:
            raise Error(
                f"{name} is sharded, and the job is finished. Use it before job.finish(), or load "
                "model.safetensors from the job's output."
            )

    def _own(self, tensor: Sharded) -> torch.Tensor:
        return (tensor if tensor.is_gradient else self._parameters[tensor.at]).detach()

    def _as_borrowed(self, tensor: Sharded) -> torch.Tensor:
        # Whoever keeps the result keeps the values, even once the parameter has given them back.
        return tensor if tensor.requires_grad else self._own(tensor)

    def _holds(self, at: int | None) -> bool:
        """On its way to the job's place, a script must not change what it has been given."""
        return at in self._shards.held and not self._session.is_alone

    def _whole(self, tensor: Sharded) -> torch.Tensor:
        if self._session.is_alone:
            return torch.zeros_like(tensor.detach())

        def attempt() -> torch.Tensor:
            self._shards.settle()
            self._session.gather(f"a use of {self.name_of(tensor)}, which is sharded,", [], b"")
            return self._shards.fetch(tensor.at, self._own(tensor))

        return self._session.commit(attempt)

    def _assign(self, target: Sharded, value: torch.Tensor) -> None:
        if describe(value) != describe(target):
            raise Error(
                f"{self.name_of(target)} is sharded. Convert the model before the job exists."
            )
        value = self._whole(value) if isinstance(value, Sharded) else value
        if self._holds(target.at):
            self._own(target).copy_(value)

    def _run_own(
        self, whole: Call, calls: list[Call], subjects: list[int | None]
    ) -> dict[int, Any]:
        """The results of those of `calls` that this rank can make, which together are `whole`."""
        own = [number for number, at in enumerate(subjects) if self._holds(at)]
        if not own or calls[0] is whole:
            return {number: _run(whole, self._own) for number in own}
        results = _run(_only(whole, own), self._own)
        return dict(zip(own, results or (), strict=False))

    def _share(self, activity: str, compute: Callable[[], dict[int, Any]], count: int) -> list[Any]:
        def attempt() -> dict[int, Any]:
            self._shards.settle()
            return dict(gather_outputs(self._session, activity, list(compute().items())))

        results = {} if self._session.is_alone else self._session.commit(attempt)
        device = self._shards.replica.device
        return [results.get(number, torch.zeros(())).to(device) for number in range(count)]

    def _unscale(self, gradients: list[Any], found_inf: torch.Tensor, factor: torch.Tensor) -> None:
        own = [each for each in gradients if not isinstance(each, Sharded) or self._holds(each.at)]
        if own:
            torch._amp_foreach_non_finite_check_and_unscale_(
                [each.detach() for each in own], found_inf, factor
            )
        if not self._session.is_alone:
            flags = self._session.commit(
                lambda: self._shards.tell("scaler.unscale_", found_inf.item())
            )
            found_inf.fill_(max(flags))


def _sharded_in(values: Any) -> Iterator[Sharded]:
    for each in values:
        if isinstance(each, Sharded):
            yield each
        elif isinstance(each, list | tuple):
            yield from _sharded_in(each)


def _run(call: Call, replace: Callable[[Sharded], torch.Tensor]) -> Any:
    def replaced(each: Any) -> Any:
        if type(each) in (list, tuple):
            return type(each)(map(replaced, each))
        return replace(each) if isinstance(each, Sharded) else each

    function, arguments, named = call
    return function(*replaced(arguments), **{key: replaced(each) for key, each in named.items()})


def _only(call: Call, numbers: list[int]) -> Call:
    """A call on lists of tensors, for some of them."""
    function, arguments, named = call
    parts = (
        [each[at] for at in numbers] if isinstance(each, list | tuple) else each
        for each in arguments
    )
    return function, tuple(parts), named


def _one_by_one(call: Call) -> list[Call]:
    return [_only(call, [number]) for number in range(len(call[1][0]))]


def _subject_of(call: Call) -> int | None:
    """The parameter that the call acts on, if it needs nothing that another rank has."""
    places = {each.at for each in _sharded_in([*call[1], *call[2].values()])}
    return places.pop() if len(places) == 1 and list(_sharded_in(call[1][:1])) != [] else None

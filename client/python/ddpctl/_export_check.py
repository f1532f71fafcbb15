"""Compares a step of an exported file with the same step in PyTorch."""

import random
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch
from torch.autograd.function import BackwardCFunction

from ddpctl._core import Error
from ddpctl._engine_trial import try_in_engine
from ddpctl._export_caller import Caller, Tensors, backward_nodes, tapped_module
from ddpctl._export_failure import WAY_OUT
from ddpctl._export_file import model_proto
from ddpctl._fixed_draws import FixedDraws

TOLERANCE = 1e-3  # Of a tensor's norm.
# Where that is exceeded, the weights are jittered by about ten roundings. A difference that is not
# far beyond what that causes in PyTorch itself is the model's own sensitivity.
JITTERS, MARGIN = [1e-6] * 3, 10
# Some gradients are 0 but for rounding, such as that of a bias before a BatchNorm. It takes more to
# change their rounding, so errors that are small beside the largest gradient get these too.
SMALL, WIDER_JITTERS = 1e-2, [1e-4] * 2
MODES = {"training": True, "evaluation": False}


def check_file(caller: Caller, file: Path) -> None:
    try:
        difference = _Check(caller, file).difference()
    except Error as error:
        raise Error(_in_users_terms(caller, str(error))) from None
    if difference:
        raise Error(
            f"the engine would not train this model as PyTorch does: {difference}. {WAY_OUT} "
            "check=False exports it all the same."
        )


def _in_users_terms(caller: Caller, refusal: str) -> str:
    node = re.search(r'"([^"]*)/\w+_\d+"', refusal)
    advice = "" if "ddpctl run" in refusal else f" {WAY_OUT}"
    return f"the engine cannot run {caller.describe(node[1] if node else '')}: {refusal}{advice}"


@dataclass
class _Step:
    tensors: dict[str, Tensors]  # By mode, and "gradients" as in EngineStep.
    factors: list[torch.Tensor]
    written: list[str]
    custom_functions: list[str]
    random_modes: list[str]


class _Check:
    def __init__(self, caller: Caller, file: Path) -> None:
        self.caller, self.file = caller, file
        self.jittered: dict[tuple[str, int], dict[str, Tensors]] = {}
        generator = torch.Generator().manual_seed(0)
        # A weight of zeros would hide the gradients of all that lies before it.
        self.weights = {
            name: torch.randn(each.shape, generator=generator) / 10
            for name, each in caller.model.named_parameters()
            if each.requires_grad and each.numel() and not each.any()
        }
        self.inputs = [_varied(each, generator) for each in caller.example.values()]
        with suppress(Exception):  # The model may not take such values.
            self.theirs = self._step()
            if not any(each.isnan().any() for each in self.theirs.tensors["training"].values()):
                return
        self.inputs = [_rows(each) for each in caller.example.values()]
        try:
            self.theirs = self._step()
        except Exception as error:
            raise Error(
                f"in PyTorch, a step on {len(self.inputs[0])} samples fails: {error}."
            ) from None

    def difference(self) -> str | None:
        with ThreadPoolExecutor() as pool:
            trial = pool.submit(
                try_in_engine, self.file, self.inputs, self.theirs.factors, self.weights
            )
            if not self.caller.tapped and (found := self._unsteadiness()):
                return found
        self.ours = trial.result()
        for name in self.theirs.written:
            if name not in self.ours.gradients or name in dict(
                self.caller.model.named_parameters()
            ):
                module = self.caller.describe(name.rpartition(".")[0])
                return f"{module} writes to {name} as it runs, and the engine would not"
        for mode in MODES:
            if found := self._output_difference(mode) or self._randomness_difference(mode):
                return found
        return self._gradient_difference()

    @contextmanager
    def _trying(self, training: bool, jitter_seed: int | None = None) -> Iterator[Tensors]:
        fast_path = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)  # It has other values under padding.
        try:
            with self.caller.trying(training) as before:
                generator = torch.Generator().manual_seed(jitter_seed or 0)
                for name, each in self.caller.model.named_parameters():
                    if name in self.weights:
                        each.data.copy_(self.weights[name])
                    if jitter_seed and each.is_floating_point():
                        reach = 2 * [*JITTERS, *WIDER_JITTERS][jitter_seed - 1]
                        noise = torch.empty(each.shape).uniform_(-reach, reach, generator=generator)
                        each.data.addcmul_(each.data, noise.to(each))
                yield before
        finally:
            torch.backends.mha.set_fastpath_enabled(fast_path)

    def _run(self, caller: Caller) -> Tensors:
        return caller.outputs(*(each.clone() for each in self.inputs))

    def _step(self, modes: Iterable[str] = MODES, jitter_seed: int | None = None) -> _Step:
        step = _Step({}, [], [], [], [])
        for mode in modes:
            training = MODES[mode]
            with self._trying(training, jitter_seed) as before:
                state = self.caller.state()
                start = {name: (each._version, each.sum().item()) for name, each in state.items()}
                with FixedDraws() as draws, torch.set_grad_enabled(training):
                    outputs = self._run(self.caller)
                    step.tensors[mode] = {name: x.detach().clone() for name, x in outputs.items()}
                    if training:
                        self._note_writes(step, state, start, before)
                        self._backward(step, outputs)
                if draws.has_drawn:
                    step.random_modes.append(mode)
        return step

    def _note_writes(
        self, step: _Step, state: Tensors, start: dict[str, tuple[int, float]], before: Tensors
    ) -> None:
        stored = self.caller.model.state_dict(keep_vars=True)
        step.tensors["gradients"] = {}
        for name, now in self.caller.state().items():
            if name not in stored or name.endswith("num_batches_tracked"):
                continue
            same_values = name in state and str(now.sum().item()) == str(start[name][1])
            if not same_values or now is not state[name] or now._version != start[name][0]:
                step.written.append(name)
            if name.endswith(("running_mean", "running_var")) and name in before:
                step.tensors["gradients"][name] = (now - before[name]) * len(self.inputs[0])

    def _backward(self, step: _Step, outputs: Tensors) -> None:
        draw = np.random.default_rng(0).standard_normal  # PyTorch's draws are fixed here.
        step.factors = [torch.as_tensor(draw(x.shape, np.float32)) for x in outputs.values()]
        custom = (node for node in backward_nodes(outputs) if isinstance(node, BackwardCFunction))
        step.custom_functions = sorted({type(x).__name__.removesuffix("Backward") for x in custom})
        pairs = zip(outputs.values(), step.factors, strict=True)
        if pulled := [(x, factor.to(x)) for x, factor in pairs if x.requires_grad]:
            torch.autograd.backward([x for x, _ in pulled], [factor for _, factor in pulled])
        for name, each in self.caller.model.named_parameters():
            if each.grad is not None:
                step.tensors["gradients"][name] = each.grad.to_dense()

    def _unsteadiness(self) -> str | None:
        """What Python decides is fixed in the file: its random numbers, and what it remembers."""
        tapped = self.caller.with_taps()
        with self._trying(training=True), torch.no_grad(), FixedDraws():
            generators = _python_generators()
            first = self._run(self.caller)
            draws = generators != _python_generators()
            repeats = range(16 if draws else 1)
            if all(not _unequal(first, self._run(self.caller)) for _ in repeats):
                return None
        if not draws and set(self.theirs.written) - set(self.theirs.tensors["gradients"]):
            return None  # That has a message of its own.
        with self._trying(training=True), torch.no_grad(), FixedDraws():
            first = self._run(tapped)
            name = next(filter(None, (_unequal(first, self._run(tapped)) for _ in repeats)), "")
        cause = (
            "it draws with random or numpy.random, and only torch's random numbers can be exported"
            if draws
            else "it probably keeps a counter or a tensor from one call to the next"
        )
        module = self.caller.describe(tapped_module(name))
        return f"{module} gives another result when it is called again; {cause}"

    def _output_difference(self, mode: str) -> str | None:
        names = self._differing(mode, getattr(self.ours, mode))
        if not names:
            return None
        if self.caller.tapped:
            return tapped_module(names[0])
        module = ""
        with suppress(Error):
            tapped, file = self.caller.with_taps(), self.file.with_name("tapped.onnx")
            onnx.save(model_proto(tapped), file)
            check = _Check(tapped, file)
            check.ours = try_in_engine(file, check.inputs, check.theirs.factors, check.weights)
            module = check._output_difference(mode) or ""
        return (
            f"in {mode} mode, the output {names[0]} differs, from {self.caller.describe(module)} "
            "on. Probably a Python number there follows the batch's size or a tensor's values, or "
            "the exporter has changed an operator's meaning"
        )

    def _randomness_difference(self, mode: str) -> str | None:
        in_engine, in_pytorch = mode in self.ours.random_modes, mode in self.theirs.random_modes
        if in_engine == in_pytorch:
            return None
        if in_engine:
            return f"{mode} would be random in the engine, and it is not in PyTorch"
        with self._trying(MODES[mode]), torch.no_grad():
            if not any(_unequal(self._run(self.caller), self._run(self.caller)) for _ in range(2)):
                return None  # It draws, but makes no use of that.
            tapped = self.caller.with_taps()
            module = self.caller.describe(tapped_module(_unequal(*map(self._run, [tapped] * 2))))
        return f"in {mode} mode, {module} is random, and the exporter has lost that"

    def _gradient_difference(self) -> str | None:
        names = self._differing("gradients", self.ours.gradients)
        parameters = dict(self.caller.model.named_parameters())
        if not names:
            return None
        name = ([each for each in names if each in parameters] or names)[-1]
        if name not in parameters:
            return f"{name} moves differently. A BatchNorm needs a momentum, and an output in use"
        functions = ", ".join(self.theirs.custom_functions).replace(
            "BackwardHookFunction", "a hook"
        )
        cause = (
            f"the backward of {functions}, since the engine derives gradients from forward alone"
            if functions
            else "a hook on a tensor, or a write under no_grad, which the file cannot hold"
        )
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        return f"the gradient of {name}{more} differs. The likely cause is {cause}"

    def _noise(self, part: str, name: str, is_small: bool) -> Iterator[float]:
        mode = "training" if part == "gradients" else part
        for seed in range(1, 1 + len(JITTERS + WIDER_JITTERS if is_small else JITTERS)):
            if (mode, seed) not in self.jittered:
                self.jittered[mode, seed] = self._step([mode], seed).tensors
            other = self.jittered[mode, seed][part].get(name)
            yield _distance(other, self.theirs.tensors[part][name])

    def _differing(self, part: str, ours: Tensors) -> list[str]:
        theirs = self.theirs.tensors[part]
        sizes = [_distance(None, x) / x.numel() ** 0.5 for x in theirs.values() if x.numel()]
        names = []
        for name, expected in theirs.items():
            largest = (
                max(sizes, default=0) if part == "gradients" else 0.1
            ) * expected.numel() ** 0.5
            error = _distance(ours.get(name), expected)
            limit = TOLERANCE * _distance(None, expected) + 1e-6 * largest
            noise = self._noise(part, name, is_small=error < SMALL * largest)
            if not (error <= limit or any(error <= limit + MARGIN * each for each in noise)):
                names.append(name)
        return names


def _distance(actual: torch.Tensor | None, expected: torch.Tensor) -> float:
    """Where `expected` is no NaN. A mask's huge numbers must not drown the others."""
    expected = expected.cpu().float().clamp(-1e9, 1e9)
    if actual is None:
        return float(expected.nan_to_num().norm())
    if actual.shape != expected.shape:
        return float("inf")
    errors = actual.cpu().float().clamp(-1e9, 1e9).sub_(expected)
    return float(errors.masked_fill_(expected.isnan(), 0).norm())


def _unequal(first: Tensors, second: Tensors) -> str:
    for name, each in first.items():
        if not _distance(second.get(name), each) <= 1e-5 * _distance(None, each):
            return name
    return ""


def _python_generators() -> str:
    return str((random.getstate(), [np.asarray(x).tolist() for x in np.random.get_state()]))


def _rows(example: torch.Tensor) -> torch.Tensor:
    """A few samples, but not as many as the example has, so that a size that is baked in shows."""
    rows = example[torch.arange(4 if len(example) == 3 else 3) % len(example)]
    return rows.nan_to_num() if rows.is_floating_point() else rows


def _varied(example: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Examples are often zeros, on which most differences would not show."""
    rows = _rows(example)
    noise = torch.rand(rows.shape, generator=generator).to(rows.device)
    if not rows.is_floating_point():
        return rows if rows.any() or rows.dtype is torch.bool else noise.round().to(rows.dtype)
    if rows.min() == rows.max():
        return noise.to(rows.dtype)
    repeats = rows[1:].eq(rows[0]).reshape(len(rows) - 1, -1).all(1)
    rows[1:][repeats] *= noise[1:][repeats] / 2 + 0.5
    return rows

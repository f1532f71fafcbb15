"""What a training_step logs, measures and returns. Each rank runs only its own micro-batches, so
that is recorded, and then replayed on all ranks as if a round had been one batch."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric, MetricCollection

from ddpctl._lightning_state import is_lightnings
from ddpctl._shims import replaced
from ddpctl._tensors import map_tensors

Record = dict[str, Any]
Result = tuple[int, float, Record]  # A micro-batch's size, loss and record.
REDUCTIONS: dict[str, Callable[[list[float]], float]] = {"sum": sum, "max": max, "min": min}


class Recorder:
    def __init__(self, trainer: Any) -> None:
        self._module = module = trainer.lightning_module
        self._metrics = dict(_outermost_metrics("", module))
        self._twins: Any = copy.deepcopy(self._metrics)  # They give a call's own result.
        self._names = {id(each): name for name, each in module.named_modules()}
        # Outputs can be large, so they travel only if the script may look at them.
        listeners = (module, *trainer.callbacks)
        self._keeps_outputs = not all(is_lightnings(each.on_train_batch_end) for each in listeners)

    def record(self, step: Callable[[], Any]) -> tuple[torch.Tensor | None, Record]:
        record: Record = {"calls": [], "logs": []}

        def call(name: str, method: str, *arguments: Any, **named: Any) -> Any:
            record["calls"].append((name, method, *_detached([arguments, named])))
            if method == "update":
                return None
            self._twins[name].reset()
            return self._twins[name].to(self._module.device)(*arguments, **named)

        def log(name: str, value: Any, *flags: Any, **named: Any) -> None:
            named.pop("sync_dist_group", None)
            if callable(reduction := named.get("reduce_fx")):
                named["reduce_fx"] = reduction.__name__
            is_metric = isinstance(value, Metric)
            value = (
                self._names[id(value)] if is_metric else _detached(torch.as_tensor(value).squeeze())
            )
            record["logs"].append((name, value, flags, named))

        with ExitStack() as stack:
            stack.enter_context(replaced(self._module, log=log))
            for name, metric in self._metrics.items():
                shims = {each: partial(call, name, each) for each in ("forward", "update")}
                stack.enter_context(replaced(metric, **shims))
            output = step()
        outputs = dict(output) if isinstance(output, Mapping) else {"loss": output}
        loss = outputs.pop("loss", None)
        record |= {
            "has_loss": loss is not None,
            "outputs": _detached(outputs) if self._keeps_outputs else {},
        }
        return loss, record

    def replay(self, results: list[Result]) -> dict[str, Any] | None:
        """Returns what training_step would have."""
        module = self._module
        logs: dict[str, list[tuple[int, Any]]] = defaultdict(list)
        settings, outputs = {}, defaultdict(list)
        for size, _, record in results:
            for name, method, *given in record["calls"]:
                arguments, named = map_tensors(lambda each: each.to(module.device), given)
                getattr(self._metrics[name], method)(*arguments, **named)
            for name, value, flags, named in record["logs"]:
                logs[name].append((named.get("batch_size") or size, value))
                settings[name] = flags, named
            for name, value in record["outputs"].items():
                outputs[name].append((size, value))
        for name, values in logs.items():
            (flags, named), first = settings[name], values[0][1]
            if isinstance(first, str):
                value = module.get_submodule(first)
            elif reduce := REDUCTIONS.get(named.get("reduce_fx")):
                value = float(reduce([each for _, each in values]))
            else:
                value = _mean(values)
            module.log(
                name, value, *flags, **named | {"batch_size": sum(size for size, _ in values)}
            )
        if not any(record["has_loss"] for _, _, record in results):
            return None
        loss = torch.tensor(
            _mean([(size, loss) for size, loss, _ in results]), device=module.device
        )
        return {name: _joined(each, module.device) for name, each in outputs.items()} | {
            "loss": loss
        }


def _outermost_metrics(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(child, Metric | MetricCollection):
            yield path + name, child
        else:
            yield from _outermost_metrics(f"{path}{name}.", child)


def _detached(value: Any) -> Any:
    return map_tensors(lambda each: each.detach().clone(), value)


def _mean(values: list[tuple[int, float]]) -> float:
    return sum(size * each for size, each in values) / sum(size for size, _ in values)


def _joined(values: list[tuple[int, Any]], device: torch.device) -> Any:
    first = values[0][1]
    if isinstance(first, float):
        return torch.tensor(_mean(values), device=device)
    if torch.is_tensor(first) and all(each.shape[1:] == first.shape[1:] for _, each in values):
        return torch.cat([each for _, each in values]).to(device)
    return first

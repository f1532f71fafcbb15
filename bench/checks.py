"""The share of a 1,000-step LeNet script that goes to ddpctl.Job's checks, on one core.

Two whole runs differ by more than that share, so it times the checks within one run.
"""

import time
from typing import Any

import torch
from torch.nn import functional
from torch.utils.data import TensorDataset

import ddpctl
from ddpctl._companions import Companions
from ddpctl._fidelity import Fidelity
from ddpctl._replica import Replica
from ddpctl._samples import Reader
from ddpctl._train_loop import TrainLoop
from ddpctl._variables import Variables
from export import LeNet
from fashion import load_split

STEPS = 1000
CHECKS = {
    Companions: ["__init__"],
    Fidelity: ["check"],
    Reader: ["probe"],
    Replica: ["check_parameters", "check_schedulers", "strangers", "watch_parameters"],
    TrainLoop: ["_snapshot", "compare_replicas", "settle"],
    Variables: ["begin"],
}
seconds: dict[str, float] = {}


def add_timer(owner: type, name: str) -> None:
    method, key = getattr(owner, name), f"{owner.__name__}.{name}"

    def timed(*arguments: Any, **named: Any) -> Any:
        start = time.perf_counter()
        result = method(*arguments, **named)
        seconds[key] = seconds.get(key, 0) + time.perf_counter() - start
        return result

    setattr(owner, name, timed)


def main() -> None:
    for owner, names in CHECKS.items():
        for name in names:
            add_timer(owner, name)
    torch.manual_seed(0)
    model, data = LeNet(), TensorDataset(*load_split("train"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    start = time.perf_counter()
    job = ddpctl.Job(model, optimizer, data, global_batch=256)
    for batch in job.steps(STEPS):
        optimizer.zero_grad()
        job.backward(lambda each: functional.cross_entropy(model(each[0]), each[1]), batch)
        optimizer.step()
    job.finish()
    total = time.perf_counter() - start
    seconds["the micro-batch that is done twice, at most"] = total / STEPS
    for name, each in sorted(seconds.items(), key=lambda pair: -pair[1]):
        print(f"{each:7.3f} s  {name}")
    print(f"{sum(seconds.values()) / total:.1%} of {total:.1f} s")


if __name__ == "__main__":
    main()

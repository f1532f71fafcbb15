"""A script's plain variables through a resume: it gets the same result, or is told."""

import json
import re
import runpy
import textwrap

import pytest
import torch
from torch import nn

from ddpctl._gradients import Gradients
from in_process import small, warnings_of

pytestmark = pytest.mark.usefixtures("in_process")

SCRIPT = """\
import copy, itertools, types, numpy as np, torch, ddpctl
torch.manual_seed(0)
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
class Data:
    rows, level = torch.randn(20, 3), 1
    def __len__(self): return 20
    def __getitem__(self, at): return self.rows[at] * self.level
data, weight, count = Data(), 1.0, 0
def loss_of(x):
    return weight * (model(x) - 1).square().mean()
def update(batch):
    optimizer.zero_grad()
    loss = job.backward(loss_of, batch)
    optimizer.step()
    return loss.item()
JOBS.append(job := ddpctl.Job(model, optimizer, data, global_batch=4, **SETTINGS))
"""

# For each script, the variable that it loses. Without one, it must resume to the same result.
CASES = {
    "accumulation": (
        "i",
        """
        for epoch in job.epochs(4):
            for i, batch in enumerate(job.batches()):
                job.backward(loss_of, batch)
                if i % 2:
                    optimizer.step()
                    optimizer.zero_grad()
        """,
    ),
    "an index that starts where the job is": (
        None,
        """
        for epoch in job.epochs(4):
            for i, batch in enumerate(job.batches(), job.step):
                job.backward(loss_of, batch)
                if i % 2:
                    optimizer.step()
                    optimizer.zero_grad()
        """,
    ),
    "accumulation that the settings turn off": (
        None,
        """
        options = types.SimpleNamespace(every=1, mode="plain")
        for epoch in job.epochs(4):
            for i, batch in enumerate(job.batches()):
                job.backward(loss_of, batch)
                if options.mode != "plain":
                    optimizer.param_groups[0]["lr"] = i
                if (i + 1) % options.every == 0 or i == 4:
                    optimizer.step()
        """,
    ),
    "accumulation that begins later": (
        "count",
        """
        late = False
        for batch in job.steps(20):
            count += 1
            job.backward(loss_of, batch)
            if not late or count % 2:
                optimizer.step()
            late = job.step > 15
        """,
    ),
    "logging": (
        None,
        """
        losses, best, seen = [], 9.0, types.SimpleNamespace(loss=0)
        for epoch in job.epochs(4):
            total = 0.0
            for i, batch in enumerate(job.batches()):
                total += (loss := update(batch))
                count += 1
                seen.loss = loss
                losses.append(loss)
                if i % 2 == 0:
                    job.log(mean=total / (i + 1), count=count, lr=optimizer.param_groups[0]["lr"])
            if total < best:
                best = total
                print(best, losses, seen)
        """,
    ),
    "warm-up in a helper": (
        "count",
        """
        def warm_up(groups, done):
            for group in groups:
                group["lr"] = min(done / 100, 0.1)
        for batch in job.steps(20):
            count += 1
            warm_up(optimizer.param_groups, count)
            update(batch)
        """,
    ),
    "warm-up by the job's step": (
        None,
        """
        for batch in job.steps(20):
            rate = job.step / 100
            optimizer.param_groups[0]["lr"] = rate
            if job.step > 3:
                weight = 0.5
            update(batch)
        """,
    ),
    "a weight that is set once": (
        "weight",
        """
        for epoch in job.epochs(4):
            if epoch == 1:
                weight = 0.5
            for batch in job.batches():
                update(batch)
        """,
    ),
    "a setting of the data": (
        "data.level",
        """
        for epoch in job.epochs(4):
            if epoch == 1:
                data.level = 2
            for batch in job.batches():
                update(batch)
        """,
    ),
    "a setting of the data in every epoch": (
        None,
        """
        for epoch in job.epochs(4):
            data.level = epoch
            for batch in job.batches():
                update(batch)
        """,
    ),
    "a plateau on the epoch's loss": (
        "total",
        """
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        def one_epoch():
            total = 0
            for batch in job.batches():
                total += update(batch)
            scheduler.step(total)
        for epoch in job.epochs(4):
            one_epoch()
        """,
    ),
    "a sum that is returned": (
        "total",
        """
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        def one_epoch():
            total = 0
            for batch in job.batches():
                total += update(batch)
            return total / 5
        for epoch in job.epochs(4):
            mean = one_epoch()
            scheduler.step(mean)
        """,
    ),
    "early stopping": (
        "patience.waited",
        """
        class Patience:
            waited = 0
            def is_over(self):
                self.waited += 1
                return self.waited > 2
        patience = Patience()
        for epoch in job.epochs(9):
            for batch in job.batches():
                update(batch)
            if patience.is_over():
                break
        """,
    ),
    "a tracked counter": (
        None,
        """
        job.track(state := {"count": 0})
        for batch in job.steps(20):
            state["count"] += 1
            weight = 1 / state["count"]
            update(batch)
        """,
    ),
    "a generator": (
        "rng",
        """
        rng = np.random.default_rng(0)
        for batch in job.steps(20):
            weight = rng.random()
            update(batch)
        """,
    ),
    "a second loader": (
        "others",
        """
        others = itertools.cycle([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7])
        for batch in job.steps(20):
            extra = next(others)
            job.backward(lambda x: loss_of(x) * extra, batch)
            optimizer.step()
        """,
    ),
    "the best weights": (
        "best",
        """
        best = None
        for batch in job.steps(20):
            update(batch)
            if job.step == 2:
                best = copy.deepcopy(model.state_dict())
        if best:
            model.load_state_dict(best)
        """,
    ),
    "averages in plain tensors": (
        None,
        """
        in_place = {name: each.clone() for name, each in model.state_dict().items()}
        rebound, centre = copy.deepcopy(in_place), torch.zeros(1)
        for batch in job.steps(20):
            update(batch)
            centre = 0.5 * centre + model.bias.detach()
            for name, each in model.state_dict().items():
                in_place[name].lerp_(each, 0.1)
                rebound[name] = 0.9 * rebound[name] + 0.1 * each
        model.load_state_dict({name: in_place[name] + rebound[name] + centre for name in rebound})
        """,
    ),
}


class StopError(Exception):
    pass


def run(folder, body, monkeypatch, stop=None, **settings):
    """It fails in step `stop`, or runs to its end."""
    script, jobs, compute = folder / "train.py", [], Gradients.compute
    script.write_text(SCRIPT + textwrap.dedent(body))

    def interrupted(*arguments):
        if jobs[0].step == stop:
            raise StopError
        return compute(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Gradients, "compute", interrupted)
        patch.setattr("ddpctl._setup.USUAL_CHECKPOINTS", {"every_steps": 13, "keep": 2})
        try:
            runpy.run_path(str(script), {"JOBS": jobs, "SETTINGS": settings})
        except StopError as error:
            jobs[0]._fail(error)  # As at the process's exit.
    return jobs[0]


@pytest.mark.parametrize("name", CASES)
def test_a_resumed_script_goes_on_as_it_was_or_is_told(tmp_path, monkeypatch, name):
    lost, body = CASES[name]
    expected, output = run(tmp_path, body, monkeypatch).digest(), tmp_path / "out"
    run(tmp_path, body, monkeypatch, stop=14, output=output)
    job = run(tmp_path, body, monkeypatch, output=output, resume=True)
    told = warnings_of(job, output)
    names = [re.search(r"value of (.*), which train.py:\d+", each)[1] for each in told]
    assert names == ([lost] if lost else [])
    assert json.loads((output / "result.json").read_text())["plan"]["mixed_history"] == bool(lost)
    assert lost or job.digest() == expected


def test_steps_that_are_done_again_must_give_the_same_loss(tmp_path, monkeypatch):
    body = """
        def hide():
            count = 0
            def tick():
                nonlocal count
                count += 1
                return count
            return tick
        tick = hide()
        for batch in job.steps(20):
            optimizer.param_groups[0]["lr"] = tick() / 100
            update(batch)
        """
    output = tmp_path / "out"
    run(tmp_path, body, monkeypatch, stop=18, output=output)
    (told,) = warnings_of(run(tmp_path, body, monkeypatch, output=output, resume=True), output)
    assert told.startswith("step 15 had a loss of")


def test_a_tracked_parameter_stays_the_one_that_the_optimizer_has(tmp_path):
    def scale_after(steps, **settings):
        scale = nn.Parameter(torch.ones(()))
        optimizer = torch.optim.SGD([scale], 0.1)
        job, _, _ = small(**settings)
        job.track(state := {"scale": scale})
        for _ in job.steps(steps):
            scale.grad = state["scale"].detach().clone()
            optimizer.step()
        job.finish()
        assert state["scale"] is scale
        return scale.item()

    scale_after(2, output=tmp_path)
    assert scale_after(4, output=tmp_path, resume=True) == scale_after(4) == pytest.approx(0.9**4)

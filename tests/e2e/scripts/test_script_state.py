"""What a script has beside its model: state, seeds, data and results."""

import copy
import json
import random
import subprocess
import sys
from collections import UserDict

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import default_collate

import ddpctl
from in_process import small, train, warnings_of

pytestmark = pytest.mark.usefixtures("in_process")


class StopError(Exception):
    pass


def eventful(stop=None, **settings):
    """Nothing here is tracked by hand. Returns the job, and all that it ends with."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.1), nn.Linear(4, 2), nn.Linear(2, 2))
    optimizer = torch.optim.Adam(model[3].parameters(), 0.1)
    others = {"second": torch.optim.SGD(model[2].parameters(), 0.1, momentum=0.9)}
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    average, distance, teacher = AveragedModel(model), nn.HuberLoss(), None
    job = ddpctl.Job(model, optimizer, torch.randn(12, 3), global_batch=4, **settings)

    def loss_of(x):
        return distance(model(x), x[:, :2] if teacher is None else teacher(x).detach() + 1)

    for epochs in (2, 6):
        for epoch in job.epochs(epochs):
            if epoch == 3:
                optimizer.add_param_group({"params": model[0].parameters()})
                distance.delta, model[1].p = 0.2, 0.5
            for batch in job.batches():
                if job.step == stop:
                    raise StopError
                model.zero_grad()
                job.backward(loss_of, batch, scaler=scaler)
                scaler.step(optimizer)
                scaler.step(others["second"])
                scaler.update()
                scheduler.step()
                average.update_parameters(model)
            job.evaluate(
                lambda _, epoch=epoch: torch.tensor(-epoch), [0]
            )  # So there is a checkpoint.
        teacher = copy.deepcopy(model).eval()
    return job, (model.state_dict(), average.state_dict(), scaler.get_scale())


@pytest.mark.parametrize("stop", [5, 8, 11, 14, 17])
def test_a_resumed_script_has_what_it_did_not_track(tmp_path, stop):
    _, expected = eventful()
    with pytest.raises(StopError) as stopped:
        eventful(stop, output=tmp_path)
    stopped.traceback[-1].locals["job"]._fail(stopped.value)  # As at the process's exit.
    job, ended = eventful(output=tmp_path, resume=True)
    torch.testing.assert_close(ended, expected, rtol=0, atol=0)
    assert warnings_of(job, tmp_path) == []


def test_a_module_that_a_resumed_script_never_makes_is_named(tmp_path):
    def run(steps, **settings):
        job, model, _ = small(output=tmp_path, **settings)
        for batch in job.steps(steps):
            job.backward(lambda x: model(x).mean(), batch)
            if job.step == 2:
                kept = copy.deepcopy(model)
                kept.eval()
        return warnings_of(job, tmp_path)

    assert run(3) == []
    (told,) = run(5, resume=True)
    assert "run.kept (a Linear) is lost" in told


def test_the_job_follows_the_scripts_seed_and_a_checkpoint_keeps_its_own(tmp_path):
    start = nn.Linear(3, 2)

    def run(own_seed, steps=4, **settings):
        torch.seed() if own_seed is None else torch.manual_seed(own_seed)
        job, model, optimizer = small(model=copy.deepcopy(start), **settings)
        train(job, model, optimizer, steps)
        job.finish()
        return job.digest()

    assert run(None) == run(0) == run(7, seed=0)
    assert len({run(0), run(1), run(2)}) == 3
    run(1, 2, output=tmp_path)
    with pytest.raises(ddpctl.Error, match="seed was 1 and is now 0"):
        run(1, seed=0, output=tmp_path, resume=True)
    assert run(2, output=tmp_path, resume=True) == run(1) == run(None, seed=1)


@pytest.mark.parametrize(
    "wrap",
    [lambda row: UserDict(x=row), lambda row: Image.fromarray(row.numpy())],
    ids=["mapping", "image"],
)
def test_other_samples_are_noticed_whatever_holds_them(tmp_path, wrap):
    def run(rows, **settings):
        job, model, optimizer = small(
            list(map(wrap, rows)), collate=len, output=tmp_path, **settings
        )
        train(job, model, optimizer, loss_of=lambda _: model.bias.sum())
        job.finish()

    rows = torch.rand(8, 2, 2)
    run(rows)
    with pytest.raises(ddpctl.Error, match="the samples' digest was"):
        run(rows.flip(0), resume=True)


MODULES_GENERATOR = random.Random()


class Augmented:
    def __init__(self):
        self.steps = [
            {"noise": np.random.default_rng()},
            np.random.RandomState(),
            torch.Generator(),
        ]
        self.level = 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        first, second, third = self.steps
        draws = [
            first["noise"].random(),
            second.rand(),
            torch.rand((), generator=third),
            MODULES_GENERATOR.random(),
        ]
        return torch.tensor([self.level, index, *draws])


def test_private_generators_and_changes_to_the_data_reach_every_loader():
    def draws(**settings):
        data, seen = Augmented(), set()
        job, model, _ = small(data, seed=1, **settings)
        before = MODULES_GENERATOR.getstate()
        for epoch in job.epochs(2):
            data.level = epoch
            batches = job.batches()
            assert len(batches) == job.steps_per_epoch
            for batch in batches:
                job.backward(
                    lambda x: seen.update(map(tuple, x.tolist())) or model.bias.sum(), batch
                )
        assert MODULES_GENERATOR.getstate() == before
        return seen

    seen = draws()
    assert sorted(row[:2] for row in seen) == [
        (level, index) for level in (0, 1) for index in range(12)
    ]
    assert len({draw for row in seen for draw in row[2:]}) == 4 * 24
    assert draws(loader_workers=1) == draws(global_batch=5, shuffle=False) == seen


def test_evaluation_reaches_a_copy_and_has_a_collate_of_its_own(tmp_path):
    def mix(rows):
        return default_collate(rows) * torch.rand(())

    data = torch.rand(9, 3)
    job, model, _ = small(
        data, nn.Sequential(nn.Linear(3, 8), nn.Dropout()), collate=mix, output=tmp_path
    )
    twin = copy.deepcopy(model)
    outputs = job.predict(lambda x: {"y": twin(x), "n": x.tolist()}, data, collate=default_collate)
    assert twin.training
    torch.testing.assert_close(outputs["y"], model.eval()(data))
    assert outputs["n"] == data.tolist()
    job.evaluate(lambda x: x.mean(), data)
    (told,) = warnings_of(job, tmp_path)
    assert "collate function is random" in told


def test_an_interrupted_batch_is_done_again():
    def run(interrupts):
        torch.manual_seed(0)
        job, model, optimizer = small(torch.rand(12, 3), nn.BatchNorm1d(3), micro_batch=2)

        def loss_of(x):
            loss = model(x).exp().mean()
            if job.step in interrupts:
                interrupts.remove(job.step)
                raise KeyboardInterrupt
            return loss

        while True:
            try:
                for _ in job.epochs(3):
                    for batch in job.batches():
                        optimizer.zero_grad()
                        job.backward(loss_of, batch)
                        optimizer.step()
                return job.digest()
            except KeyboardInterrupt:
                pass

    assert run([2, 3, 3, 9]) == run([])


def test_the_results_keep_their_own_names(tmp_path):
    job, model, _ = small(model=torch.compile(nn.Linear(3, 2), backend="eager"), output=tmp_path)
    for batch in job.steps(1):
        loss = job.backward(lambda x: model(x).mean(), batch)
        job.log(step=7, epoch=8, loss=9)
    job.finish()
    line = json.loads((tmp_path / "metrics.jsonl").read_text())
    assert [line[key] for key in ("step", "epoch", "loss")] == [1, 1, pytest.approx(loss.item())]
    assert [line[f"logged_{key}"] for key in ("step", "epoch", "loss")] == [7, 8, 9]
    nn.Linear(3, 2).load_state_dict(load_file(tmp_path / "model.safetensors"))


@pytest.mark.parametrize(
    ("flags", "ending", "state"),
    [([], "raise SystemExit(3)", "failed"), (["-i"], "a_typo", "succeeded")],
    ids=["status", "prompt"],
)
def test_the_result_says_how_the_script_ended(tmp_path, flags, ending, state):
    start = "import torch, ddpctl; model = torch.nn.Linear(1, 1)\n"
    start += "job = ddpctl.Job(model, [], [0], global_batch=1, output='.')"
    subprocess.run([sys.executable, *flags], input=f"{start}\n{ending}\n", text=True, cwd=tmp_path)
    assert json.loads((tmp_path / "result.json").read_text())["state"] == state

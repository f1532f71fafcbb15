"""Iterable data sets."""

import copy
import itertools
import random

import datasets
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import ddpctl
from in_process import small, train

pytestmark = pytest.mark.usefixtures("in_process")


class Shuffled(IterableDataset):
    def __iter__(self):
        return iter(random.sample(range(22), 22))


class Bookmarked(IterableDataset):
    """It keeps its place, and its order depends on the passes that it has made."""

    def __init__(self):
        self.place = {"passes": 0, "at": 0}
        self.reads = 0

    def __iter__(self):
        while self.place["at"] < 22:
            self.place["at"] += 1
            self.reads += 1
            yield (self.place["at"] + 5 * self.place["passes"]) % 22
        self.place = {"passes": self.place["passes"] + 1, "at": 0}

    def state_dict(self):
        return self.place

    def load_state_dict(self, state):
        self.place = state


def hugging_face(buffer=0):
    stream = datasets.Dataset.from_dict({"n": range(22)}).to_iterable_dataset(num_shards=3)
    stream = stream.shuffle(seed=1, buffer_size=buffer) if buffer else stream
    next(iter(stream))  # As people do, to see what it holds.
    return stream


def numbers(rows):
    return [row["n"] if isinstance(row, dict) else row for row in rows]


def seen(stream, steps, **settings):
    """Each step's samples."""
    job, model, _ = small(stream, collate=numbers, micro_batch=4, seed=1, **settings)
    by_step = {}
    for batch in job.steps(steps):
        job.backward(lambda rows: by_step.update({job.step: rows}) or model.bias.sum(), batch)
    job.finish()
    return list(by_step.values())


@pytest.mark.parametrize(
    "make",
    [Shuffled, Bookmarked, hugging_face, lambda: hugging_face(buffer=5)],
    ids=["plain", "with state", "hugging face", "with a shuffle buffer"],
)
def test_each_sample_comes_once_an_epoch_wherever_the_job_stops(tmp_path, make):
    whole = seen(make(), 18)
    assert [len(each) for each in whole] == [4, 4, 4, 4, 4, 2] * 3
    for first in (0, 6, 12):
        assert sorted(itertools.chain(*whole[first : first + 6])) == list(range(22))
    parts = seen(make(), 2, output=tmp_path)
    for steps in (6, 9, 11, 18):
        parts += seen(make(), steps, output=tmp_path, resume=True)
    assert parts == whole


def test_a_data_sets_own_state_saves_reading_up_to_the_place(tmp_path):
    seen(Bookmarked(), 4, output=tmp_path)
    seen(stream := Bookmarked(), 5, output=tmp_path, resume=True)
    assert stream.reads <= 3 * 4 + 6  # The probes, and the last two batches.


class Rows(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        yield from self.rows


@pytest.mark.parametrize("drop_last", [False, True])
def test_epochs_of_a_stream_train_as_in_plain_pytorch(drop_last):
    stream = Rows(torch.randn(11, 3))
    job, model, optimizer = small(stream, drop_last=drop_last, loader_workers=2)
    plain = copy.deepcopy(model)
    plain_optimizer = torch.optim.SGD(plain.parameters(), 0.1, momentum=0.9)
    for _ in job.epochs(3):
        for batch, x in zip(job.batches(), DataLoader(stream, 4, drop_last=drop_last), strict=True):
            optimizer.zero_grad()
            job.backward(lambda x: model(x).square().mean(), batch)
            optimizer.step()
            plain_optimizer.zero_grad()
            plain(x).square().mean().backward()
            plain_optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    torch.testing.assert_close(job.predict(model, stream, micro_batch=3), plain(stream.rows))
    mean = job.evaluate(lambda x: model(x).mean(), stream, micro_batch=3)["loss"]
    assert mean == pytest.approx(plain(stream.rows).mean().item(), rel=1e-4)


def test_a_stream_that_has_changed_is_not_resumed(tmp_path):
    seen(Rows(list(range(22))), 3, output=tmp_path)
    with pytest.raises(ddpctl.Error, match="other samples for batch 3 of epoch 0"):
        seen(Rows([*range(8), *range(9, 22)]), 5, output=tmp_path, resume=True)


@pytest.mark.parametrize(
    ("stream", "settings", "message"),
    [
        (iter([1.0]), {}, "cannot be read a second time"),
        (Rows(itertools.count()), {}, "began with other samples"),
        (Rows([]), {}, "gave 0 samples"),
        (Rows([1.0]), {"drop_last": True}, "gave 1 samples"),
        (Rows([1.0]), {"sampler": [0]}, "Remove the sampler"),
    ],
)
def test_a_bad_stream_is_refused(stream, settings, message):
    with pytest.raises(ddpctl.Error, match=message):
        train(*small(stream, **settings))

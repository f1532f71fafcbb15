"""Recurrent, random, routed and encoder-decoder models: as in PyTorch, and exact on any workers."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import ddpctl
import reference
from harness import slow
from patterns import Block
from reference import write_job

SAMPLES = 12
SGD = {"lr": 0.1, "momentum": 0.9}
SPEC = {"optimizer": SGD, "global_batch": 6, "micro_batch": 2, "steps": 2, "loss": "model"}


def lstm(dropout):
    def loss(s, tokens, labels):
        return functional.cross_entropy(s.head(s.layers(s.table(tokens))[0][:, -1]), labels)

    layers = nn.LSTM(5, 8, 2, batch_first=True, dropout=dropout)
    model = Block(loss, table=nn.Embedding(9, 5), layers=layers, head=nn.Linear(8, 3))
    return model, [torch.randint(9, (SAMPLES, 6)), torch.randint(3, (SAMPLES,))]


def vae(noise):
    def loss(s, x, target):
        mean, spread = s.encoder(x).chunk(2, 1)
        drawn = mean + torch.randn_like(mean) * (spread / 2).exp() * noise
        divergence = (mean.square() + spread.exp() - 1 - spread).mean() / 2
        return functional.binary_cross_entropy_with_logits(s.decoder(drawn), target) + divergence

    x = torch.rand(SAMPLES, 10)
    return Block(loss, encoder=nn.Linear(10, 6), decoder=nn.Linear(3, 10)), [x, x]


def experts(noise):
    def loss(s, x, labels):
        shares, chosen = (s.gate(x) + torch.randn_like(x[:, :4]) * noise).topk(2)
        routed = torch.zeros_like(x[:, :4]).scatter(1, chosen, shares.softmax(1))
        return functional.cross_entropy(torch.einsum("be,bi,eoi->bo", routed, x, s.experts), labels)

    model = Block(loss, gate=nn.Linear(6, 4), experts=nn.Parameter(torch.randn(4, 3, 6)))
    return model, [torch.randn(SAMPLES, 6), torch.randint(3, (SAMPLES,))]


def t5(dropout):
    sizes = {"vocab_size": 20, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(
        **sizes, decoder_start_token_id=0, dropout_rate=dropout, use_cache=False
    )
    model = Block(
        lambda s, tokens, labels: s.inner(input_ids=tokens, labels=labels).loss,
        inner=transformers.T5ForConditionalGeneration(config),
    )
    # Micro-batches then have unequal numbers of labels.
    padding = torch.arange(4) >= torch.randint(1, 5, (SAMPLES, 1))
    labels = torch.randint(20, (SAMPLES, 4)).masked_fill(padding, -100)
    return model, [torch.randint(20, (SAMPLES, 5)), labels]


def job_for(folder, model, inputs):
    ddpctl.export(model, [each[:2] for each in inputs], folder / "model.onnx")
    return write_job(folder, inputs[:-1], inputs[-1], **SPEC)


@pytest.mark.parametrize("kind", [lstm, slow(vae), slow(experts), slow(t5)])
def test_it_trains_as_in_pytorch_on_whole_batches(tmp_path, kind):
    model, inputs = kind(0.0)
    job = job_for(tmp_path, model, inputs)
    assert job.train_alone()["plan"]["warnings"] == []
    optimizer, losses = torch.optim.SGD(model.parameters(), **SGD), []
    for batch in torch.arange(SAMPLES).split(6):
        optimizer.zero_grad()
        (loss := model(*(each[batch] for each in inputs))).backward()
        losses.append(loss.item())
        optimizer.step()
    reference.assert_agrees(job, model, losses)


@pytest.mark.parametrize("kind", [slow(lstm), slow(vae), experts, slow(t5)])
def test_one_digest_on_one_to_three_workers(tmp_path, gpus, kind):
    job = job_for(tmp_path, *kind(0.2))
    for device, counts in (("cpu", (1, 2, 3)), ("cuda", range(1, gpus + 1))):
        results = [job.train(workers, {"device": device}) for workers in counts]
        assert len({each["weights_digest"] for each in results}) == 1
    assert job.train_alone({"seed": 1}, "cuda:0")["weights_digest"] != results[0]["weights_digest"]
    assert job.train_alone({"precision": "bf16"}, "cuda:0")["train_loss"] == pytest.approx(
        results[0]["train_loss"], rel=0.05
    )

"""A variational autoencoder on Fashion-MNIST."""

import argparse

import torch
from torch.distributions import kl_divergence

import ddpctl
from vae import VAE, fashion_mnist

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--samples", type=int, default=60_000)
options = parser.parse_args()

torch.manual_seed(0)
images = fashion_mnist(options.samples)
model = VAE()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)


def loss_of(batch: list[torch.Tensor]) -> torch.Tensor:
    posterior, likelihood = model(batch[0])
    surprise: torch.Tensor = kl_divergence(posterior, model.prior()) - likelihood.log_prob(batch[0])
    return surprise.mean()


job = ddpctl.Job(model, optimizer, images, global_batch=128)
for epoch in job.epochs(options.epochs):
    for batch in job.batches():
        optimizer.zero_grad()
        loss = job.backward(loss_of, batch)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 100)
        optimizer.step()
    print(f"epoch {epoch + 1}: loss {loss.item():.2f}")
job.save(model.state_dict(), "vae.pt")

"""The JAX peer: the PyTorch models' layers, channels-last, with the whole step under one jit.

It is spared dropout and BatchNorm's running statistics.
"""

import sys
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from torch import nn

from peer import serve
from small_gpt import HEADS
from works import WORKS

Weights = dict[int, Array]  # By the id of PyTorch's parameter.


def max_pool(x: Array, size: int, stride: int, pad: int) -> Array:
    padding = ((0, 0), (pad, pad), (pad, pad), (0, 0))
    pooled: Array = lax.reduce_window(
        x, -jnp.inf, lax.max, (1, size, size, 1), (1, stride, stride, 1), padding
    )
    return pooled


def apply(weights: Weights, layer: Any, x: Array) -> Array:
    def through(x: Array, *layers: nn.Module) -> Array:
        return reduce(lambda value, each: apply(weights, each, value), layers, x)

    weight, bias = (
        weights.get(id(getattr(layer, name, None)), jnp.zeros(())) for name in ("weight", "bias")
    )
    match type(layer).__name__:
        case "Sequential" | "Conv2dNormActivation":
            return through(x, *layer)
        case "Linear":
            return x @ weight + bias
        case "Conv2d":
            padding, layout = [(side, side) for side in layer.padding], ("NHWC", "HWIO", "NHWC")
            return bias + lax.conv_general_dilated(
                x, weight, layer.stride, padding, None, None, layout, layer.groups
            )
        case "BatchNorm2d" | "LayerNorm":
            axes = (0, 1, 2) if x.ndim == 4 else -1
            return jax.nn.standardize(x, axes, epsilon=layer.eps) * weight + bias
        case "ReLU":
            return jax.nn.relu(x)
        case "ReLU6":
            return jax.nn.relu6(x)
        case "GELU":
            return jax.nn.gelu(x, approximate=False)
        case "Flatten":
            return x.transpose(0, 3, 1, 2).reshape(len(x), -1)
        case "LeNet":
            for conv in (layer.conv1, layer.conv2):
                x = max_pool(through(x, conv, nn.ReLU()), 2, 2, 0)
            return through(x, nn.Flatten(), layer.fc1, nn.ReLU(), layer.fc2, nn.ReLU(), layer.fc3)
        case "BasicBlock":
            y = through(x, layer.conv1, layer.bn1, layer.relu, layer.conv2, layer.bn2)
            return jax.nn.relu(y + through(x, *(layer.downsample or [])))
        case "ResNet":
            x = max_pool(through(x, layer.conv1, layer.bn1, layer.relu), 3, 2, 1)
            x = through(x, layer.layer1, layer.layer2, layer.layer3, layer.layer4)
            return through(x.mean((1, 2)), layer.fc)
        case "InvertedResidual":
            return x + through(x, layer.conv) if layer.use_res_connect else through(x, layer.conv)
        case "MobileNetV2":
            return through(through(x, layer.features).mean((1, 2)), layer.classifier[-1])
        case "Block":
            parts = jnp.split(through(x, layer.norm, layer.project), 3, -1)
            q, k, v = (part.reshape(*x.shape[:2], HEADS, -1) for part in parts)
            x += through(
                jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape), layer.merge
            )
            return x + through(x, layer.mlp)
        case "SmallGpt":
            table = weights[id(layer.tokens.weight)]
            return through(table[x] + weights[id(layer.positions)], layer.blocks) @ table.T
    raise NotImplementedError(layer)


def weights_of(model: nn.Module) -> Weights:
    weights = {id(each): jnp.array(each.detach().numpy()) for each in model.parameters()}
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            weight = weights[id(layer.weight)]
            weights[id(layer.weight)] = (
                weight.T if weight.ndim == 2 else weight.transpose(2, 3, 1, 0)
            )
    return weights


def updated(
    settings: dict[str, Any], count: Array, slots: list[Array], gradient: Array
) -> list[Array]:
    rate, (weight, first, *second) = settings["lr"], slots
    if not second:
        velocity = settings["momentum"] * first + gradient
        return [weight - rate * velocity, velocity]
    mean, square = 0.9 * first + 0.1 * gradient, 0.999 * second[0] + 0.001 * gradient**2
    change = mean / (1 - 0.9**count) / (jnp.sqrt(square / (1 - 0.999**count)) + 1e-8)
    return [weight * (1 - rate * settings["weight_decay"]) - rate * change, mean, square]


def main() -> None:
    work = WORKS[sys.argv[1]]
    model, slots = work.model(), 2 if work.is_text else 1
    state = {
        key: [w, *(jnp.zeros_like(w) for _ in range(slots))] for key, w in weights_of(model).items()
    }
    inputs, labels = work.data()
    inputs = inputs if work.is_text else inputs.permute(0, 2, 3, 1)
    batches = [
        [jnp.array(tensor[first : first + work.batch].numpy()) for tensor in (inputs, labels)]
        for first in range(0, len(inputs), work.batch)
    ]

    def loss_of(weights: Weights, x: Array, y: Array) -> Array:
        return -jnp.take_along_axis(
            jax.nn.log_softmax(apply(weights, model, x)), y[..., None], -1
        ).mean()

    @partial(jax.jit, donate_argnums=0)
    def train(old: dict[int, list[Array]], count: Array, x: Array, y: Array) -> Any:
        loss, gradients = jax.value_and_grad(loss_of)({key: old[key][0] for key in old}, x, y)
        return {key: updated(work.optimizer, count, old[key], gradients[key]) for key in old}, loss

    def step(number: int) -> Any:
        nonlocal state
        state, loss = train(state, number + 1.0, *batches[number % len(batches)])
        return loss

    serve(step, sys.stdin)


if __name__ == "__main__":
    main()

"""Small networks that between them reach every kernel. Each comes with its sample shape."""

import random

import torch
from torch import nn
from torch.nn import functional


def classifier(shape, *layers):
    features = nn.Sequential(*layers, nn.Flatten())
    width = features(torch.zeros(1, *shape)).shape[1]
    return nn.Sequential(*features, nn.Linear(width, 5)), shape


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Flattening(nn.Module):
    def __init__(self, flatten):
        super().__init__()
        self.conv, self.head, self.flatten = nn.Conv2d(1, 4, 3), nn.Linear(256, 5), flatten

    def forward(self, x):
        return self.head(self.flatten(functional.relu(self.conv(x))))


class Branching(nn.Module):
    """A skip connection, a ReLU that cannot fuse, tied weights, and two equal biases."""

    def __init__(self):
        super().__init__()
        self.stem, self.block = nn.Conv2d(2, 5, 3, padding=1), nn.Conv2d(5, 5, 3, padding=1)
        self.mix, self.twice, self.head = nn.Linear(80, 12), nn.Linear(12, 12), nn.Linear(12, 5)
        nn.init.zeros_(self.mix.bias)
        nn.init.zeros_(self.twice.bias)

    def forward(self, x):
        x = self.stem(x)
        x = functional.relu(x + self.block(functional.relu(x)))
        x = self.mix(functional.relu(functional.max_pool2d(x, 2)).flatten(1))
        return self.head(self.twice(functional.relu(self.twice(x))))


def wide():
    return classifier(
        (3, 9, 10),
        *(nn.Conv2d(3, 24, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(24, 32, 3, stride=2, padding=1), nn.ReLU()),
        nn.Conv2d(32, 32, 3, padding=2, dilation=2, groups=32, bias=False),
        *(nn.Conv2d(32, 20, 1, groups=2), nn.ReLU(), nn.MaxPool2d(2, stride=1)),
        *(nn.Flatten(), nn.Linear(320, 600), nn.ReLU()),
    )


def winograd():
    """With ragged tiles, every padding, and channels that end within a panel."""
    return classifier(
        (2, 11, 6),
        *(nn.Conv2d(2, 48, 1), nn.Conv2d(48, 80, 3, padding=(1, 2)), nn.ReLU()),
        nn.Conv2d(80, 32, 3, padding=(0, 3), bias=False),
    )


def narrow_winograd():
    """With ragged tiles, padding, and rows that are strided and dilated."""
    return classifier(
        (4, 17, 13),
        *(nn.Conv2d(4, 7, 5, padding=(1, 3)), nn.ReLU()),
        nn.Conv2d(7, 9, (3, 5), (2, 1), dilation=(2, 1), bias=False),
    )


def random_convolutions(seed):
    pick = random.Random(seed).randint
    channels = pick(1, 4)
    shape, layers = (channels, pick(30, 37), pick(30, 37)), []
    for _ in range(2):
        out, kernel = pick(1, 19), (pick(1, 5), pick(1, 4))
        stride, padding = (pick(1, 2), pick(1, 2)), (pick(0, 3), pick(0, 2))
        layers.append(
            nn.Conv2d(
                channels, out, kernel, stride, padding, (1, pick(1, 2)), bias=bool(pick(0, 3))
            )
        )
        layers += [nn.ReLU()] * pick(0, 1)
        layers.append(nn.MaxPool2d(pick(2, 3), pick(1, 2), padding=1, ceil_mode=bool(pick(0, 1))))
        channels = out
    return classifier(shape, *layers)


MODELS = {
    "mlp": lambda: classifier((37,), nn.Linear(37, 19), nn.ReLU()),
    "one_dimension": lambda: classifier(
        (2, 31), nn.Conv1d(2, 3, 4, 2, 1), nn.ReLU(), nn.MaxPool1d(2)
    ),
    "same_padding": lambda: classifier((1, 8, 8), nn.Conv2d(1, 3, 4, padding="same")),
    "branching": lambda: (Branching(), (2, 8, 8)),
    "wide": wide,
    "winograd": winograd,
    "narrow_winograd": narrow_winograd,
    **{f"random{seed}": lambda seed=seed: random_convolutions(seed) for seed in range(10)},
}

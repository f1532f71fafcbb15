"""Writes lenet.onnx: the network, with PyTorch's default initial weights."""

from pathlib import Path

import torch
from torch import nn
from torch.nn import functional


class LeNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 6, 5)
        self.conv2 = nn.Conv2d(6, 16, 5)
        self.fc1 = nn.Linear(256, 120)
        self.fc2 = nn.Linear(120, 84)
        self.fc3 = nn.Linear(84, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = functional.max_pool2d(functional.relu(self.conv1(x)), 2)
        x = functional.max_pool2d(functional.relu(self.conv2(x)), 2)
        x = torch.flatten(x, 1)
        x = functional.relu(self.fc1(x))
        x = functional.relu(self.fc2(x))
        logits: torch.Tensor = self.fc3(x)
        return logits


def main() -> None:
    torch.manual_seed(0)
    program = torch.onnx.export(
        LeNet().eval(),
        (torch.zeros(2, 1, 28, 28),),
        input_names=["images"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch"},),
    )
    assert program is not None
    # The exporter notes each node's stack trace, with the paths of the machine that ran it.
    for node in program.model.graph:
        node.metadata_props.clear()
    program.save(Path(__file__).with_name("lenet.onnx"), external_data=False)


if __name__ == "__main__":
    main()

"""Stands in for nvidia-modprobe and the driver, with dev/ and proc/ in the working folder.

The host has two GPUs, whose minor numbers are 1 and 4. The first has a MIG instance.
"""

import argparse
from pathlib import Path

DRIVER = {
    "gpus/0000:17:00.0/information": "Model: \t\t NVIDIA H100\nDevice Minor: \t 1\n",
    "gpus/0000:2a:00.0/information": "Model: \t\t NVIDIA H100\nDevice Minor: \t 4\n",
    "capabilities/gpu1/mig/gi1/access": "DeviceFileMinor: 147\nDeviceFileMode: 292\n",
    "capabilities/gpu1/mig/gi1/ci0/access": "DeviceFileMinor: 148\nDeviceFileMode: 292\n",
}


def create(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


parser = argparse.ArgumentParser()
parser.add_argument("-c", type=int, action="append", default=[])
parser.add_argument("-f", type=Path, action="append", default=[])
parser.add_argument("-u", action="store_true")
flags = parser.parse_args()

for name, text in DRIVER.items():  # They appear once the module is loaded.
    create(Path("proc/driver/nvidia", name), text)
for minor in flags.c:
    usual = "nvidiactl" if minor == 255 else f"nvidia{minor}"
    for name in ["nvidia-uvm", "nvidia-uvm-tools"] if flags.u else [usual]:
        create(Path("dev", name))
for capability in flags.f:
    create(Path("dev", f"nvidia-cap{capability.read_text().split()[1]}"))

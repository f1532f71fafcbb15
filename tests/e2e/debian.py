"""A clean Debian root."""

import os
import subprocess

import pytest

from harness import program


def bootstrap(root):
    if os.geteuid() != 0:
        pytest.skip("debootstrap needs root")
    query = ["apt-get", "indextargets", "--format=$(REPO_URI)", "Origin: Debian", "Label: Debian"]
    mirror = subprocess.check_output(query, text=True).split()[0]
    command = [program("debootstrap"), "--variant=minbase", "--include=ca-certificates"]
    subprocess.run([*command, "bookworm", root, mirror], check=True)
    # However this host reaches its mirror.
    for folder in ("etc/apt/apt.conf.d", "etc/ssl/certs", "usr/local/share/ca-certificates"):
        subprocess.run(
            ["cp", "-rL", "--remove-destination", f"/{folder}/.", root / folder], check=True
        )
    return root

"""The package as users install it. Run these with: scripts/test -m packaging"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from harness import ROOT

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(1500)]

# The flags of the tests' own build, so that ccache has every object.
SETTINGS = [
    "--config-settings=cmake.define.DDP_WERROR=ON",
    "--config-settings=cmake.define.DDP_CUDA=OFF",
]


@pytest.fixture(autouse=True)
def outside_the_checkout(monkeypatch, tmp_path):
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.setenv("CXX", os.environ.get("CXX", "c++"))  # For ccache, its name counts.
    monkeypatch.chdir(tmp_path)


def install_and_train(source):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "clean"], check=True)
    programs = Path("clean/bin").absolute()
    # Borrowed, since installing PyTorch again takes minutes.
    (packages,) = Path("clean/lib").glob("*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run(
        [programs / "python", "-m", "pip", "install", "-q", *SETTINGS, source], check=True
    )

    example = shutil.copytree(ROOT / "examples/vae", "vae") + "/train.py"
    outputs = [
        subprocess.check_output([*start, example, "--samples=500"], text=True)
        for start in ([programs / "python"], [programs / "ddpctl", "run", "--local=2"])
    ]
    alone, together = (re.findall(r"epoch .*", output) for output in outputs)
    assert len(alone) == 3
    assert alone == together
    return packages / "ddpctl"


def test_the_wheel_needs_none_of_the_builds_libraries(tmp_path):
    environment = {**os.environ, "DDP_DIST": str(tmp_path)}
    subprocess.run([ROOT / "scripts/wheel", *SETTINGS], check=True, env=environment)
    package = install_and_train(*tmp_path.glob("*.whl"))
    files = [*package.glob("*.so"), *package.glob("bin/*")]
    needs = subprocess.check_output(["ldd", *files], text=True)
    assert not re.findall(r"=> (?:/usr)?/lib\S*(?:gloo|grpc|absl|protobuf|torch)", needs)
    assert "libtorch" not in needs


def test_pip_installs_from_a_git_url(tmp_path):
    """A copy of the working tree, so that what is not committed yet counts too."""
    git = ["git", f"--git-dir={tmp_path}/source/.git", f"--work-tree={ROOT}"]
    subprocess.run(["git", "init", "-q", "source"], check=True)
    subprocess.run([*git, "add", "--all"], check=True, cwd=ROOT)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    subprocess.run([*git, *author, "commit", "-qm", "Copy"], check=True, cwd=ROOT)
    assert (install_and_train(f"git+file://{tmp_path}/source") / "py.typed").exists()

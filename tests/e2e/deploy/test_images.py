"""The Dockerfile, built by buildah on a Debian root that is made here."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from debian import bootstrap
from harness import ROOT, SCRIPTS, program

pytestmark = [pytest.mark.platforms, pytest.mark.timeout(3000)]


def test_a_script_trains_inside_the_image(tmp_path, request):
    storage = tmp_path / "storage"
    request.addfinalizer(lambda: shutil.rmtree(storage, ignore_errors=True))

    def buildah(*words):
        command = [
            program("buildah"),
            "--storage-driver=vfs",
            f"--root={storage}",
            f"--runroot={tmp_path}/run",
            *map(str, words),
        ]
        env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "BUILDAH_ISOLATION": "chroot"}
        return subprocess.check_output(command, env=env, cwd=ROOT, text=True).strip()

    root = bootstrap(tmp_path / "root")
    base = buildah("from", "scratch")
    buildah("add", base, root, "/")
    buildah(
        "config",
        "--env=PIP_CERT=/etc/ssl/certs/ca-certificates.crt",
        "--env=PATH=/usr/sbin:/usr/bin",
        base,
    )
    buildah("commit", "--rm", base, "base")
    objects = subprocess.check_output(["ccache", "--get-config=cache_dir"], text=True).strip()
    buildah(
        "build",
        "--pull-never",
        "--file=deploy/Dockerfile",
        "--target=pytorch",
        "--build-arg=DEBIAN_IMAGE=localhost/base",
        f"--volume={objects}:/root/.cache/ccache",
        "--tag=ddpctl:pytorch",
        ".",
    )

    (work := tmp_path / "work").mkdir()
    work.chmod(0o777)
    shutil.copy(SCRIPTS / "loop.py", work)
    container = buildah("from", "--pull-never", "ddpctl:pytorch")
    inside = "id -u; cd /work; uv --version; python3 loop.py 20; ddpctl run --local 2 loop.py 20"
    said = buildah(
        "run",
        f"--volume={work}:/work",
        "--volume=/dev/shm:/dev/shm",
        container,
        "sh",
        "-ec",
        inside,
    )
    assert said.startswith("7470\n")
    digests = re.findall(r"digest (\w+)", said)
    assert len(digests) > 1
    assert set(digests) == {
        subprocess.check_output([sys.executable, work / "loop.py", "20"], text=True).split()[1]
    }

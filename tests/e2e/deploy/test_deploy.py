"""docs/deploy.md's systemd section, as it is written."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys

import pytest

from debian import bootstrap
from harness import BIN, ROOT, SCRIPTS, program, wait_for

GUIDE = (ROOT / "docs/deploy.md").read_text()


def install(root):
    command = ["cmake", "--install", BIN.parent, "--prefix", root / "usr", "--component", "main"]
    subprocess.run(command, check=True, capture_output=True)


class Host:
    """A network namespace, and a folder that stands for its file system."""

    def __init__(self, name, network, cluster, folder):
        self.name, self.cluster, self.root = name, cluster, folder / name
        namespace, self.address = network.add_host()
        self.prefix, self.head = network.enter(namespace), self
        self.home = self.root / "home"
        self.home.mkdir(parents=True)
        self.env = {"PATH": f"{self.root}/usr/bin:{os.environ['PATH']}", "HOME": str(self.home)}
        self.env |= {"XDG_CONFIG_HOME": str(self.home / ".config"), "DDP_CACHE": ""}
        self.notices = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.notices.settimeout(30)
        self.notices.bind(str(self.root / "n"))

    def localise(self, text):
        text = re.sub(r"(?<!:)/(etc|usr/share)/ddpctl", rf"{self.root}\g<0>", text)
        return text.replace("head.example.com:", str(self.head.root)).replace(
            "head.example.com", self.head.address
        )

    def install(self):
        install(self.root)
        rules = self.root / "usr/lib/tmpfiles.d/ddpctl.conf"
        owner = ["sed", "-i", "s/root root/0 0/", rules]  # This root has no passwd file.
        subprocess.run(owner, check=True)
        subprocess.run([program("systemd-tmpfiles"), "--create", "--root", self.root], check=True)

    def follow(self, heading):
        (block,) = re.findall(rf"```sh\n# {heading}\n(.*?)```", GUIDE, re.S)
        if "apt install ./ddpctl_*.deb\n" in block:
            self.install()
        script = 'apt() { :; }; systemctl() { :; }; scp() { cp "$@"; }\n' + self.localise(block)
        command = [*self.prefix, "bash", "-ec", script]
        done = subprocess.run(command, env=self.env, cwd=self.home, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        for unit in re.findall(r"systemctl enable --now (\S+)", block):
            self.start(unit)
        return done.stdout

    def start(self, unit):
        template, at, instance = unit.partition("@")
        text = (self.root / f"usr/lib/systemd/system/{template}{at}.service").read_text()
        credentials = self.root / "run/credentials"
        credentials.mkdir(parents=True)
        specifiers = {"d": credentials, "i": instance, "H": self.name}
        specifiers |= {"S": self.root / "var/lib", "C": self.root / "var/cache"}
        text = re.sub("%(.)", lambda match: str(specifiers[match[1]]), text)

        def values(key):
            return re.findall(rf"^{key}=(.*)", text, re.M)

        for name, source in (value.split(":") for value in values("LoadCredential")):
            shutil.copy(f"{self.root}{source}", credentials / name)
        env = dict(pair.split("=") for line in values("Environment") for pair in line.split())
        env |= {"NOTIFY_SOCKET": self.notices.getsockname(), "WATCHDOG_USEC": "2000000"}
        if at:
            env["DDP_ALLOW_COMMANDS"] = "1"
        command = shlex.split(self.localise(*values("ExecStart")))
        self.daemon = self.cluster.spawn([*self.prefix, *command], env=self.env | env)
        self.await_notice("READY=1")

    def await_notice(self, notice):
        wait_for(lambda: notice in self.notices.recv(4096).decode().splitlines(), notice)


def test_the_guide_leads_to_a_secured_cluster(network, empty_cluster, lenet, tmp_path):
    names = ("head", "one", "two", "laptop")
    hosts = [Host(name, network, empty_cluster, tmp_path) for name in names]
    head, one, two, laptop = hosts
    for host in hosts:
        host.head = head
    secrets = head.root / "etc/ddpctl/secrets"

    head.follow("As root on the coordinator's host")
    one.follow("As root on each worker's host")
    two.follow("As root on each worker's host")
    head.follow("As root on the coordinator's host, for each user")
    laptop.install()
    shutil.copy(secrets / "ca.pem", laptop.home)
    shutil.copy(head.home / "laptop.token", laptop.home)
    told = laptop.follow("On the user's machine")

    result = json.loads((laptop.home / "lenet/out/lenet/result.json").read_text())
    assert (result["plan"]["workers"], result["plan"]["transport"]) == (2, "tcp")
    assert result["weights_digest"] == lenet.train(1, {"epochs": 1})["weights_digest"]
    assert "so rank 0 keeps it in" in told

    # A script's downloads outlive it.
    (laptop.home / "code").mkdir()
    keeps = "ddpctl run --workdir code --no-python sh -c 'echo kept > \"$XDG_CACHE_HOME/model\"'"
    subprocess.run([*laptop.prefix, "sh", "-c", keeps], env=laptop.env, cwd=laptop.home, check=True)
    assert {path.read_text() for path in tmp_path.glob("*/var/cache/**/model")} == {"kept\n"}

    table = [sys.executable, "-m", "deploy.access_table", secrets, head.address]
    subprocess.run([*laptop.prefix, *table], cwd=ROOT / "tests/e2e", check=True)

    for host in (one, two, head):
        host.await_notice("WATCHDOG=1")
        host.daemon.terminate()
        host.await_notice("STOPPING=1")
        assert host.daemon.wait(30) == 0


@pytest.fixture
def installed(tmp_path, monkeypatch):
    install(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "usr/bin"), prepend=os.pathsep)
    return tmp_path


def test_systemd_accepts_the_units(installed):
    analyze = program("systemd-analyze")
    units = installed / "usr/lib/systemd/system"
    shutil.copytree("/lib/systemd/system", units, symlinks=True, dirs_exist_ok=True)
    for unit in ("ddp-coordinator.service", "ddp-worker@0.service"):
        command = [analyze, "verify", f"--root={installed}", "--man=no", "--recursive-errors=no"]
        done = subprocess.run([*command, unit], capture_output=True, text=True)
        assert (done.returncode, done.stdout + done.stderr) == (0, "")
        section = (units / unit.replace("@0", "@")).read_text().partition("[Service]")[0]
        assert "\nStartLimitIntervalSec=0\n" in section


def test_the_unit_creates_every_gpu_device(tmp_path):
    unit = (ROOT / "deploy/systemd/ddp-worker@.service").read_text()
    stand_in = shlex.join([sys.executable, str(SCRIPTS / "nvidia_modprobe.py")])
    (modprobe := tmp_path / "modprobe").write_text(f'#!/bin/sh\nexec {stand_in} "$@"\n')
    modprobe.chmod(0o755)
    for line in re.findall(r"^ExecStartPre=-\+(.*)", unit, re.M):
        assert not set("$%\\") & set(line), "systemd would expand it"
        line = line.replace("/usr/bin/nvidia-modprobe", str(modprobe))
        subprocess.run(shlex.split(line.replace(" /proc/", " proc/")), cwd=tmp_path, check=True)
    made = {path.name for path in (tmp_path / "dev").iterdir()}
    whole_gpus = {"nvidiactl", "nvidia1", "nvidia4", "nvidia-uvm", "nvidia-uvm-tools"}
    assert made == whole_gpus | {"nvidia-cap147", "nvidia-cap148"}


COMPLETERS = {
    "bash": "source usr/share/bash-completion/completions/ddpctl; COMP_WORDS=(ddpctl {0})\n"
    'COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); _ddpctl; echo "${{COMPREPLY[@]}}"',
    "zsh": "compadd() {{ shift; echo $@ }}; words=(ddpctl {0}); CURRENT=$#words\n"
    "source usr/share/zsh/vendor-completions/_ddpctl",
    "fish": "source usr/share/fish/vendor_completions.d/ddpctl.fish; complete -C 'ddpctl {0}'",
}


@pytest.mark.parametrize("shell", COMPLETERS)
@pytest.mark.parametrize(
    ("typed", "word"), [("sub", "submit"), ("token rev", "revoke"), ("submit x --det", "--detach")]
)
def test_shells_complete(installed, shell, typed, word):
    command = [program(shell), "-c", COMPLETERS[shell].format(typed)]
    assert subprocess.check_output(command, cwd=installed, text=True).split() == [word]


@pytest.mark.packaging
@pytest.mark.timeout(1500)
def test_the_deb_trains_in_a_clean_debian(tmp_path):
    root = bootstrap(tmp_path / "root")
    subprocess.run([ROOT / "scripts/deb", root / "root"], check=True)
    script = """
        mount -t proc proc /proc; cd
        apt-get update
        apt-get install -y --no-install-recommends ./ddpctl_*.deb dataset-fashion-mnist
        cp -r /usr/share/ddpctl/lenet .; ddpctl submit lenet/job.yaml --local 2 --set epochs=3
    """
    command = ["unshare", "--mount", "chroot", root, "sh", "-ec", script]
    subprocess.run(command, check=True, env={"PATH": "/usr/sbin:/usr/bin", "HOME": "/root"})
    result = json.loads((root / "root/lenet/out/lenet/result.json").read_text())
    assert result["test_accuracy"] > 0.8

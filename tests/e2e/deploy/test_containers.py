"""The Kubernetes manifests, the Helm chart and the Compose file, on the real programs."""

import json
import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress

import kubernetes_validate
import psutil
import pytest
import yaml

from harness import BIN, ROOT, ddpctl, program, wait_for

DEPLOY = ROOT / "deploy"
FIELDS = {"metadata.name": "ddp-worker-x1", "spec.nodeName": "node", "status.podIP": "127.0.0.1"}
PROBE = """import http.client as c, ssl, sys
scheme, port, path = sys.argv[1:]
options = {"context": ssl._create_unverified_context()} if scheme == "HTTPS" else {}
link = getattr(c, scheme + "Connection")("127.0.0.1", port, **options)
link.request("GET", path)
sys.exit(link.getresponse().status != 200)"""


def chart(gpus):
    values = f"--set=worker.gpus={gpus},s3.writeRoots={{s3://runs}},s3.secret=ddp-s3"
    text = subprocess.check_output(
        [program("helm"), "template", "ddp", DEPLOY / "helm/ddpctl", values]
    )
    return list(yaml.safe_load_all(text))


def manifests(overlay):
    text = subprocess.check_output(
        [program("kustomize"), "build", DEPLOY / "kubernetes/overlays" / overlay]
    )
    return list(yaml.safe_load_all(text))


def pod_of(documents, kind):
    (owner,) = (document for document in documents if document["kind"] == kind)
    return owner["spec"]["template"]["spec"]


class Sandbox:
    """Runs containers' command lines in a network namespace, with folders for their mounts."""

    def __init__(self, network, cluster, folder):
        self.prefix, self.cluster, self.folder = network.enter(network.hub), cluster, folder
        self.secrets = folder / "secrets"
        assert ddpctl("init", self.secrets).returncode == 0
        (self.secrets / "credentials").write_text(
            "[default]\naws_access_key_id=a\naws_secret_access_key=b\n"
        )
        self.containers, self.runners = {}, {}

    def start(self, name, command, env, mounts):
        """`mounts` gives each path the names of the secrets in it, or other files' paths."""
        for path, files in mounts.items():
            (folder := self.folder / f"{name}{path}").mkdir(parents=True)
            for file in files:
                shutil.copy(self.secrets / file, folder)

        def localise(text):
            text = re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], text)
            text = re.sub(r"=(ddp-)?coordinator:", "=localhost:", text)
            path = text.rpartition("=")[2]
            assert not path.startswith("/") or path.startswith(tuple(mounts)), "not on a volume"
            return re.sub("(^|=)/", rf"\1{self.folder}/{name}/", text)

        variables = {key: localise(value) for key, value in env.items()}
        variables["PATH"] = f"{BIN}:{os.environ['PATH']}"
        self.runners[name] = lambda words, **options: self.cluster.spawn(
            [*self.prefix, *map(localise, words)], env=variables, **options
        )
        self.containers[name] = self.runners[name](command, start_new_session=True)

    def close(self):
        for container in self.containers.values():
            with suppress(ProcessLookupError):
                os.killpg(container.pid, signal.SIGKILL)

    def passes(self, container, probe):
        if "exec" in container[probe]:
            run = self.runners[container["name"]]
            return run(container[probe]["exec"]["command"], stderr=subprocess.DEVNULL).wait() == 0
        get = container[probe]["httpGet"]
        (port,) = (p["containerPort"] for p in container["ports"] if p["name"] == get["port"])
        command = ["python3", "-c", PROBE, get.get("scheme", "HTTP"), str(port), get["path"]]
        return subprocess.run([*self.prefix, *command], capture_output=True).returncode == 0

    def run(self, *arguments):
        access = ("--ca", self.secrets / "ca.pem", "--token-file", self.secrets / "user.token")
        return ddpctl(*access, "--json", *arguments, prefix=self.prefix)

    def workers(self):
        return json.loads(self.run("workers").stdout).get("workers")

    def await_worker(self):
        return wait_for(self.workers, "a worker")[0]


@pytest.fixture
def sandbox(network, empty_cluster, tmp_path):
    sandbox = Sandbox(network, empty_cluster, tmp_path)
    yield sandbox
    sandbox.close()


@pytest.mark.parametrize(("overlay", "gpus"), [("cpu", None), ("gpu", 1), ("gpu-node", 8)])
def test_manifests_fit_the_schemas(overlay, gpus):
    documents = manifests(overlay)
    for document in documents:
        kubernetes_validate.validate(document, kubernetes_validate.latest_version(), strict=True)
    limits = pod_of(documents, "Deployment")["containers"][0]["resources"]["limits"]
    assert limits.get("nvidia.com/gpu") == gpus


def start_pod(sandbox, documents, kind):
    pod = pod_of(documents, kind)
    pattern = r"create secret generic (\S+) --from-file=secrets/{?([^}\s]*)"
    secrets = dict(re.findall(pattern, (ROOT / "docs/deploy.md").read_text()))
    files = {
        v["name"]: secrets[v["secret"]["secretName"]].split(",")
        for v in pod["volumes"]
        if "secret" in v
    }
    maps = {d["metadata"]["name"]: d["data"] for d in documents if d["kind"] == "ConfigMap"}
    for volume in (v for v in pod["volumes"] if "configMap" in v):
        for name, text in maps[volume["configMap"]["name"]].items():
            (sandbox.folder / name).write_text(text)
            files.setdefault(volume["name"], []).append(sandbox.folder / name)
    (container,) = pod["containers"]
    env = {
        entry["name"]: entry.get("value") or FIELDS[entry["valueFrom"]["fieldRef"]["fieldPath"]]
        for entry in container.get("env", [])
    }
    mounts = {m["mountPath"]: files.get(m["name"], []) for m in container["volumeMounts"]}
    sandbox.start(container["name"], container["command"] + container["args"], env, mounts)
    wait_for(lambda: sandbox.passes(container, "startupProbe"), "the startup probe")
    return container


@pytest.mark.parametrize("overlay", ["cpu", "gpu"])
def test_pods_start_and_answer_their_probes(sandbox, overlay, request):
    if overlay == "gpu":
        request.getfixturevalue("stand_in")
    documents = manifests(overlay)
    worker = start_pod(sandbox, documents, "Deployment")
    assert not sandbox.passes(worker, "readinessProbe")
    coordinator = start_pod(sandbox, documents, "StatefulSet")
    wait_for(lambda: sandbox.passes(worker, "readinessProbe"), "the worker to be ready")
    assert sandbox.passes(coordinator, "readinessProbe")
    assert sandbox.passes(coordinator, "livenessProbe")
    assert sandbox.passes(worker, "livenessProbe")
    joined = sandbox.await_worker()
    assert (joined["name"], joined["host"]) == ("ddp-worker-x1", "node")
    assert joined["device"]["kind"] == {"cpu": "cpu", "gpu": "cuda"}[overlay]


@pytest.mark.parametrize("gpus", [0, 1, 2])
def test_the_charts_pods_start(stand_in, sandbox, gpus):
    documents = chart(gpus)
    worker = start_pod(sandbox, documents, "Deployment")
    start_pod(sandbox, documents, "StatefulSet")
    wait_for(lambda: sandbox.passes(worker, "readinessProbe"), "the workers to be ready")
    assert [each["device"]["kind"] for each in sandbox.workers()] == (["cuda"] * gpus or ["cpu"])


@pytest.fixture
def node_pod(stand_in, sandbox, monkeypatch):
    """The pod of the overlay gpu-node, once it is ready, on a node with as many GPUs as it asks."""
    documents = manifests("gpu-node")
    limits = pod_of(documents, "Deployment")["containers"][0]["resources"]["limits"]
    monkeypatch.setenv("DDP_STAND_IN_GPUS", str(limits["nvidia.com/gpu"]))
    container = start_pod(sandbox, documents, "Deployment")
    assert not sandbox.passes(container, "readinessProbe")
    start_pod(sandbox, documents, "StatefulSet")
    wait_for(lambda: sandbox.passes(container, "readinessProbe"), "the workers to be ready")
    return container


def test_a_nodes_pod_trains_on_all_its_gpus_and_drains(node_pod, sandbox, job):
    gpus = node_pod["resources"]["limits"]["nvidia.com/gpu"]
    assert len({worker["device"]["uuid"] for worker in sandbox.workers()}) == gpus
    assert sandbox.passes(node_pod, "livenessProbe")
    shared = sandbox.folder / "worker/shared"
    for name in ("train-x.gz", "train-y"):
        shutil.copy(job.scratch / name, shared)
    settings = {"workers": gpus, "steps": 1, "micro_batch": 5, "data.test": ""}
    settings["data.train"] = f"{{inputs: {shared}/train-x.gz, labels: {shared}/train-y}}"
    done = sandbox.run(*job.arguments(settings))
    assert done.returncode == 0, done.stderr
    assert (job.result()["plan"]["workers"], job.result()["plan"]["transport"]) == (gpus, "NCCL")
    sandbox.containers["worker"].terminate()
    assert sandbox.containers["worker"].wait(30) == 0
    wait_for(lambda: not sandbox.workers(), "the workers to leave, and none to be lost")


def test_a_nodes_pod_ends_with_any_of_its_workers(node_pod, sandbox):
    psutil.Process(sandbox.containers["worker"].pid).children()[-1].kill()
    assert sandbox.containers["worker"].wait(30) == 1
    wait_for(lambda: [w["state"] for w in sandbox.workers()] == ["lost"], "the others to leave")


def test_compose_services_start(sandbox, monkeypatch):
    monkeypatch.setenv("DDP_USER", "1000:1000")
    command = [program("docker-compose"), "-f", DEPLOY / "compose.yaml", "config", "--format=json"]
    services = json.loads(subprocess.check_output(command))["services"]
    assert len({service["image"] for service in services.values()}) == len(services)
    for name, service in services.items():
        mounts = {volume["target"]: [] for volume in service["volumes"]}
        mounts |= {"/tmp": [], "/run/secrets": [secret["source"] for secret in service["secrets"]]}
        sandbox.start(name, service["command"], service.get("environment", {}), mounts)
    assert sandbox.await_worker()["state"] == "idle"

"""The chart and the overlays on a real API server. It has no nodes, so pods are only admitted."""

import json
import os
import subprocess

import pytest

from harness import ROOT, program, wait_for

pytestmark = pytest.mark.platforms


class ApiServer:
    def __init__(self, network, cluster, folder):
        self.prefix, self.env = (
            network.enter(network.hub),
            {"KUBECONFIG": str(folder / "kubeconfig"), "HOME": str(folder)},
        )
        key = folder / "accounts.key"
        subprocess.run(["openssl", "genrsa", "-out", key], check=True, capture_output=True)
        (folder / "tokens.csv").write_text("token,admin,1,system:masters\n")

        def start(name, *flags):
            cluster.spawn(
                [*self.prefix, program(name), *flags], stderr=(folder / f"{name}.log").open("w")
            )

        start("etcd", f"--data-dir={folder}/etcd")
        start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--cert-dir={folder}",
            f"--token-auth-file={folder}/tokens.csv",
            f"--advertise-address={network.hub_address}",
            "--service-cluster-ip-range=10.78.0.0/24",
            "--service-account-issuer=https://localhost",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
        )
        self.run(
            "kubectl",
            "config",
            "set-cluster",
            "test",
            "--server=https://127.0.0.1:6443",
            "--insecure-skip-tls-verify",
        )
        self.run("kubectl", "config", "set-credentials", "admin", "--token=token")
        self.run(
            "kubectl",
            "config",
            "set-context",
            "test",
            "--cluster=test",
            "--user=admin",
            "--namespace=ddpctl",
        )
        self.run("kubectl", "config", "use-context", "test")
        wait_for(
            lambda: self.attempt("kubectl", "get", "--raw=/readyz").returncode == 0,
            "the API server",
            90,
        )
        start(
            "kube-controller-manager",
            f"--kubeconfig={folder}/kubeconfig",
            "--leader-elect=false",
            "--secure-port=0",
        )
        self.run("kubectl", "create", "namespace", "ddpctl")
        self.run(
            "kubectl",
            "label",
            "namespace",
            "ddpctl",
            *(f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")),
        )

    def attempt(self, name, *words):
        return subprocess.run(
            [*self.prefix, program(name), *words],
            env=os.environ | self.env,
            capture_output=True,
            text=True,
        )

    def run(self, *words):
        done = self.attempt(*words)
        assert done.returncode == 0, done.stderr
        assert "PodSecurity" not in done.stderr
        return done.stdout

    def get(self, kind):
        return json.loads(self.run("kubectl", "get", kind, "--output=json"))["items"]

    def await_pods(self, app, count):
        def find():
            pods = [pod for pod in self.get("pods") if pod["metadata"]["labels"]["app"] == app]
            return pods if len(pods) == count else None

        return wait_for(find, f"{count} pods of {app}", 90)


@pytest.fixture
def server(network, empty_cluster, tmp_path):
    return ApiServer(network, empty_cluster, tmp_path)


def test_the_chart_is_admitted_under_the_restricted_profile(server):
    lax = ["kubectl", "run", "lax", "--image=lax", "--dry-run=server"]
    wait_for(lambda: "violates PodSecurity" in server.attempt(*lax).stderr, "the profile to hold")
    chart = ROOT / "deploy/helm/ddpctl"
    s3 = "--set=s3.writeRoots={s3://runs},s3.secret=s3,s3.region=eu-west-1"
    server.run("helm", "install", "ddp", chart, s3, "--set=worker.image=mine:1,worker.replicas=3")
    server.run("helm", "install", "big", chart, s3, "--set=worker.gpus=8,autoscaling.enabled=true")
    assert server.await_pods("ddp-worker", 3)[0]["spec"]["containers"][0]["image"] == "mine:1"
    (big,) = server.await_pods("big-worker", 1)
    assert big["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "8"}
    server.await_pods("ddp-coordinator", 1)
    assert {mode for claim in server.get("pvc") for mode in claim["spec"]["accessModes"]} == {
        "ReadWriteOnce"
    }
    assert (
        server.get("hpa")[0]["spec"]["metrics"][0]["external"]["metric"]["name"]
        == "ddp_workers_wanted"
    )


def test_the_overlays_are_admitted_too(server):
    for overlay in ("gpu-node", "gpu", "cpu"):
        path = ROOT / "deploy/kubernetes/overlays" / overlay
        server.run("kubectl", "apply", "-k", path)
        server.await_pods("ddp-worker", 2)
        server.await_pods("ddp-coordinator", 1)
        server.run("kubectl", "delete", "deployment", "ddp-worker", "--cascade=foreground")

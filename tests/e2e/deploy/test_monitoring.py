"""Prometheus, TensorBoard, structured logs and ddpctl top."""

import json
import shutil
import subprocess
from contextlib import suppress
from datetime import datetime
from urllib.parse import urlencode

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness import FOREVER, ROOT, STAND_IN, Cluster, free_port, program, wait_for

MONITORING = ROOT / "deploy/monitoring"
AWKWARD_NAME = 'a"} 1\\n<b>é'


def start_prometheus(secured):
    folder = shutil.copytree(MONITORING, secured.secrets, dirs_exist_ok=True)
    config = yaml.safe_load((folder / "prometheus.yaml").read_text())
    config["global"] |= {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [secured.http]
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    subprocess.run([program("promtool"), "check", "config", folder / "prometheus.yaml"], check=True)
    server = Cluster()
    server.http = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=prometheus.yaml", f"--web.listen-address={server.http}"]
    secured.spawn([program("prometheus"), *flags, "--storage.tsdb.path=data"], cwd=folder)

    def query(expression):
        with (
            suppress(ConnectionError),
            server.fetch("/api/v1/query?" + urlencode({"query": expression})) as answer,
        ):
            if answer.status != 503:
                return json.load(answer)["data"]["result"]
        return None

    return query


@pytest.mark.parametrize(
    "kind", ["cpu", pytest.param("gpu", marks=pytest.mark.xdist_group("gpus"))]
)
def test_prometheus_scrapes_and_alerts(secured, lenet, kind, request):
    if kind == "gpu":
        request.getfixturevalue("stand_in")
    query = start_prometheus(secured)
    secured.start_worker(
        "a",
        "--threads",
        1,
        "--read-root",
        "/usr/share/datasets",
        env={"LD_LIBRARY_PATH": str(STAND_IN)},
    )
    secured.await_progress(secured.submit(lenet, {**FOREVER, "workers": 1, "name": AWKWARD_NAME}))
    assert (
        wait_for(lambda: query("ddp_job_step > 0"), "a scrape")[0]["metric"]["name"] == AWKWARD_NAME
    )
    secured.submit(lenet, {"workers": "{min: 2, max: 5}"})
    for name, count in (("needed", 3), ("wanted", 6)):
        wait_for(lambda n=name, c=count: query(f"ddp_workers_{n} == {c}"), f"the workers {name}")

    for panel in json.loads((MONITORING / "grafana.json").read_text())["panels"]:
        expression = panel["targets"][0]["expr"]
        if kind == "gpu" or "ddp_gpu" not in expression:
            wait_for(lambda e=expression: query(e), expression)
    with secured.fetch("/metrics") as response:
        subprocess.run(["promtool", "check", "metrics"], input=response.read(), check=True)

    assert not query('ALERTS{alertname=~"DdpWorkersLost|DdpJobWaiting"}')
    secured.workers["a"].kill()
    for alert in ("DdpWorkersLost", "DdpJobWaiting"):
        wait_for(lambda a=alert: query(f'ALERTS{{alertname="{a}"}}'), alert)
    secured.coordinator.kill()
    wait_for(lambda: query('ALERTS{alertname="DdpCoordinatorDown"}'), "the last alert")


def test_tensorboard_reads_the_output(job, tmp_path):
    job.train(
        2, {"data.validation": f"{{inputs: {tmp_path}/test-x.gz, labels: {tmp_path}/test-y}}"}
    )
    events = EventAccumulator(str(job.output)).Reload()
    for tag, name in (("train/loss", "metrics.jsonl"), ("validation/loss", "validation.jsonl")):
        lines = job.metrics(name)
        assert [event.step for event in events.Scalars(tag)] == [line["step"] for line in lines]
        losses = [line["loss"] for line in lines]
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(losses)


def test_logs_can_be_json(empty_cluster, job):
    empty_cluster.start_coordinator("--log-format=json", stderr=subprocess.PIPE)
    empty_cluster.start_workers("a")
    empty_cluster.await_end(empty_cluster.submit(job, {"name": AWKWARD_NAME}))
    empty_cluster.coordinator.terminate()
    lines = [json.loads(line) for line in empty_cluster.coordinator.stderr]
    assert all(datetime.fromisoformat(line["time"]) and line["level"] for line in lines)
    assert any(line.get("job") == "1" for line in lines)
    assert any(line.get("worker") == "a" for line in lines)


def test_top_shows_the_cluster_and_keeps_names_as_text(cluster, job):
    cluster.start_worker("a\x1b[2J", "--threads", 1, "--host", "rack", wait=False)
    cluster.await_progress(cluster.submit(job, {**FOREVER, "name": "first"}))
    cluster.submit(job, {"name": "second"})
    screen = cluster.run("top", "--once").stdout
    for word in ("rack", "busy", "first", "running", "second", "queued"):
        assert word in screen
    assert "\x1b" not in screen

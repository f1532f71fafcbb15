"""plan, compare, the bottleneck and the trace. Their timings are judged in bench/."""

import json
import re
from xml.etree import ElementTree

from harness import contents, ddpctl


def ask(*words):
    done = ddpctl(*words, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_plan_trains_nothing_and_knows_the_memory_that_a_run_takes(job):
    before = contents(job.scratch)
    forecast = ask("plan", job.path, "--local", 2, "--hardware", "4x20GB,1x1MB", "--link=1Mbit")
    assert contents(job.scratch) == before
    assert forecast["plan"]["steps_per_epoch"] == 5
    described, tiny, local = forecast["setups"]
    assert [each["fits"] for each in tiny["predictions"]] == [False]
    assert "out of memory" in tiny["problem"]
    # Each of four ranks sends 1.5 times LeNet's 178 KB, at 125 KB a second.
    assert 2 < described["predictions"][0]["step_seconds"] < 4
    assert len(local["predictions"]) == 4
    pipeline = local["predictions"][3]
    members = json.loads(job.run(2, {"strategy": "model_parallel"}, ["--json"]).stdout)["members"]
    assert pipeline["planned_bytes"] == max(each["times"]["planned_bytes"] for each in members)


def test_plan_for_the_cluster_as_it_is(cluster, job):
    assert "no worker for this job" in cluster.run("plan", job.path).stderr
    cluster.start_workers("a", "b", apart=True)
    text = cluster.run("plan", job.path, "--set", "workers={min: 1, max: 8}").stdout
    assert "the cluster: 2 workers, with links of 1.2 GB/s" in text
    assert "These are predictions" in text
    assert "such as 4x20GB" in cluster.run("plan", job.path, "--hardware", "4x20").stderr


def test_compare_tries_each_set_up_and_writes_a_report(job, tmp_path):
    report, name = tmp_path / "report.html", "<script>&"
    words = ["compare", job.path, "--local=3", "--steps=5", "--report", report]
    comparison = ask(*words, "--batch=20,50", f"--set=name={name}")
    trials = comparison["trials"]
    assert [each["workers"] for each in trials] == [1, 2, 2, 2, 2, 3, 3, 3, 3] * 2
    assert all(each["samples_per_second"] > 0 and each["compute_share"] > 0 for each in trials)
    assert len({each["weights_digest"] for each in trials}) == 2
    assert not list(tmp_path.glob("out*"))
    assert trials[-1]["weights_digest"] == job.train(1, {"steps": 5})["weights_digest"]

    page = report.read_text()
    assert name not in page
    assert "&lt;script&gt;&amp;" in page
    charts = [ElementTree.fromstring(svg) for svg in re.findall(r"<svg.*?</svg>", page, re.S)]
    assert len(charts) == 3
    assert len(charts[0].findall("{*}rect")) == 1 + len(trials)

    report.write_text("someone's page")
    assert "is no earlier report" in ddpctl(*words).stderr


def test_compare_on_a_cluster_reports_what_fails(cluster, job, tmp_path):
    cluster.start_workers("a", "b")
    stages = ["--set=strategy=auto", "--set=stages=[absent, fc*]"]
    done = cluster.run("compare", job.path, "--steps=3", "--report", tmp_path / "r.html", *stages)
    assert done.returncode == 0, done.stderr
    assert (
        'model_parallel on 2 workers failed at global batch 50: stages has the pattern "absent"'
        in done.stdout
    )
    assert not list(tmp_path.glob("out*"))


def test_a_job_names_its_bottleneck(job):
    done = job.run(4, {"micro_batch": 50, "steps": 200})
    assert "bottleneck: idle workers: 3 of 4 have no micro-batch" in done.stdout


def test_the_trace_shows_one_forward_and_one_backward_in_turn(job):
    done = job.run(2, {"strategy": "model_parallel", "steps": 1}, ["--trace"])
    assert f"timeline: {job.output}/trace.json" in done.stdout
    events = json.loads((job.output / "trace.json").read_text())["traceEvents"]
    ranks = {each["pid"]: each["args"]["name"] for each in events if each["name"] == "process_name"}
    spans = sorted((each for each in events if each["ph"] == "X"), key=lambda each: each["ts"])
    passes = dict.fromkeys(ranks.values(), "")
    for span in spans:
        assert span["dur"] >= 0
        if span["name"] in ("forward", "backward"):
            passes[ranks[span["pid"]]] += span["name"][0]
    assert passes == {"rank 0": "ffbfbfbfbb", "rank 1": "fbfbfbfbfb"}
    assert {"step", "exchange", "add", "update"} <= {span["name"] for span in spans}

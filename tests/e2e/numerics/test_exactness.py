import json

import pytest

from harness import summary, wait_for


@pytest.mark.parametrize("micro_batch", [1, 11, 50])
def test_uneven_batches_give_one_result(job, micro_batch):
    settings = {"micro_batch": micro_batch}
    expected = summary(job.train(1, settings, ["--threads", 1]))
    metrics = job.metrics()
    assert [line["samples"] for line in metrics] == [50, 50, 50, 50, 30] * 3
    for workers, threads in ((1, 3), (2, 2), (3, 1), (7, 2)):
        assert summary(job.train(workers, settings, ["--threads", threads])) == expected
        assert job.metrics() == metrics


def test_the_default_micro_batch_does_not_depend_on_the_cluster(job):
    results = [job.train(workers, {"micro_batch": ""}) for workers in (1, 5)]
    assert summary(results[0]) == summary(results[1])


@pytest.mark.parametrize(
    ("hosts", "transport"),
    [([1] * count, "tcp") for count in (2, 3, 4, 7)] + [([3, 2, 2], "shared memory + tcp")],
)
def test_tcp_between_network_namespaces_gives_the_same_result(
    job, network, empty_cluster, hosts, transport
):
    expected = summary(job.train(1))
    cluster = empty_cluster
    cluster.start_coordinator(listen=f"{network.hub_address}:0", prefix=network.enter(network.hub))
    for count in hosts:
        host, address = network.add_host()
        for index in range(count):
            worker = cluster.start_worker(f"{index}-{host}", prefix=network.enter(host))
            assert worker["address"] == address
    done = cluster.ask(*job.arguments({"workers": sum(hosts)}))
    assert done["plan"]["transport"] == transport
    assert summary(done["result"]) == summary(job.result()) == expected


def test_lenet_over_tcp_equals_lenet_over_shared_memory(lenet, network, empty_cluster):
    settings = {"steps": 240, "workers": 3}
    expected = lenet.train(3, settings)
    assert expected["plan"]["transport"] == "shared memory"
    cluster = empty_cluster
    cluster.start_coordinator(listen=f"{network.hub_address}:0", prefix=network.enter(network.hub))
    for name in "abc":
        cluster.start_worker(name, prefix=network.enter(network.add_host()[0]))
    done = cluster.ask(*lenet.arguments(settings))
    assert done["plan"]["transport"] == "tcp"
    assert summary(done["result"]) == summary(expected)


def test_fast_reduction_is_close_and_says_that_it_is_not_exact(job):
    exact = job.train(1)
    for workers in (3, 7):
        done = job.run(workers, {"reduction": "fast", "precision": "tf32"})
        assert "not exact: reduction is fast" in done.stdout
        assert "the CPU computes in fp32, not tf32" in done.stdout
        assert job.result()["test_loss"] == pytest.approx(exact["test_loss"], rel=1e-5)


@pytest.mark.parametrize("threads", [1, 2])
def test_an_idle_worker_takes_over_a_slow_neighbours_micro_batch(cluster, lenet, threads):
    """The job ends before the ranks could share the batch out anew."""
    cluster.start_worker("quick", "--threads=1")
    cluster.start_worker("slow", f"--threads={threads}", env={"DDP_CPU_ISA": "scalar"})
    settings = {"global_batch": 1536, "micro_batch": 128, "steps": 5, "epochs": "", "data.test": ""}
    expected = lenet.train_alone(settings)["weights_digest"], lenet.metrics()

    def taken_over():
        ended = cluster.await_end(cluster.submit(lenet, settings | {"workers": 2, "trace": True}))
        assert (ended["result"]["weights_digest"], lenet.metrics()) == expected
        events = json.loads((lenet.output / "trace.json").read_text())["traceEvents"]
        return any(event["name"] == "taken over" for event in events)

    # Nothing is on offer if the quick worker ends its share before the slow one gets a core.
    wait_for(taken_over, "a micro-batch to be taken over", timeout=120)


@pytest.mark.parametrize("workers", [2, 4, 16])
def test_workers_send_no_more_than_a_ring_all_reduce(job, workers):
    settings = {"global_batch": 64, "micro_batch": 4, "steps": 3, "epochs": ""}
    state = json.loads(job.run(workers, settings, ["--json"]).stdout)
    ring = 2 * (workers - 1) / workers * 4 * state["plan"]["parameters"] * settings["steps"]
    sent = [member["times"]["sent_bytes"] / ring for member in state["members"]]
    assert sent == pytest.approx([1] * workers, abs=0.1)

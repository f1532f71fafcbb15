"""Scripts that know nothing of ddpctl."""

import hashlib
import json
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

import ddpctl as package
from harness import BIN, SCRIPTS, TORCHRUN, ddpctl, is_gone, slow, wait_for

DUMP = "import json; json.dump(dict(os.environ), open(f'{sys.argv[1]}{rank}', 'w'))"
DAEMONIZE = """
if os.fork() == 0:
    os.setsid()
    os.fork() or time.sleep(100)
    os._exit(0)
os.wait()
"""
WAIT = """
print("waiting")
while not os.path.exists(sys.argv[1]):
    time.sleep(0.01)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def script(text, name="script.py"):
    Path(name).write_text(f"import os, sys, time\nrank = int(os.environ['RANK'])\n{text}")
    return name


def start_workers(cluster, *names, flags=(), **options):
    for name in names:
        cluster.start_worker(name, "--allow-commands", *flags, **options)


def log_of(cluster, job):
    return cluster.run("logs", job).stdout


@pytest.mark.parametrize("kind", ["ddp", slow("accelerate"), slow("lightning")])
def test_a_stock_script_gives_torchruns_weights(kind):
    command = [*TORCHRUN, SCRIPTS / "stock.py", kind, "theirs.pt"]
    subprocess.run(command, check=True, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})
    done = ddpctl(
        "run",
        "--standalone",
        "--nproc_per_node=2",
        "--env=OMP_NUM_THREADS=1",
        SCRIPTS / "stock.py",
        kind,
        "ours.pt",
    )
    assert done.returncode == 0, done.stderr
    torch.testing.assert_close(torch.load("ours.pt"), torch.load("theirs.pt"), rtol=0, atol=0)


def test_it_sets_every_variable_that_torchrun_sets():
    subprocess.run([*TORCHRUN, script(DUMP), "theirs"], check=True, env=os.environ)
    assert ddpctl("run", "--local", 2, "script.py", "ours").returncode == 0
    for rank in range(2):
        theirs, ours = (json.loads(Path(f"{who}{rank}").read_text()) for who in ("theirs", "ours"))
        added = {name for name in theirs if name not in os.environ}
        assert added <= set(ours)
        alike = {name for name in added if "RANK" in name or "SIZE" in name or "RESTART" in name}
        assert len(alike) >= 10
        assert {name: ours[name] for name in alike} == {name: theirs[name] for name in alike}


def test_arguments_reach_the_script_as_they_are():
    words = [
        "--local",
        "--json",
        "-m",
        "--",
        "",
        "a b",
        "$HOME; `id`",
        "*",
        "é\n",
        "status",
        "--help",
    ]
    script("print(ascii(sys.argv[1:])); print('aside', file=sys.stderr)")
    for way in (["script.py"], ["-m", "script"], ["--no_python", "python3", "script.py"]):
        done = ddpctl("run", "--nproc-per-node", 1, *way, *words)
        assert (done.stdout, done.stderr) == (f"[rank 0] {words!a}\n", "[rank 0] aside\n")


def test_a_job_file_gives_command_variables_and_folder():
    Path("inner").mkdir()
    script("print(os.environ['WORD'], os.path.basename(os.getcwd()))", "inner/a.py")
    Path("job.yaml").write_text("command: python3 a.py\nworkdir: inner\nenv: {WORD: 007}\n")
    done = ddpctl("submit", "job.yaml", "--local", 2)
    assert sorted(done.stdout.splitlines()) == ["[rank 0] 007 inner", "[rank 1] 007 inner"]


def test_no_line_of_a_talkative_script_is_lost():
    done = ddpctl("run", "--local", 1, script("for i in range(15000): print(i)"))
    assert done.stdout == "".join(f"[rank 0] {i}\n" for i in range(15000))


def test_the_first_failure_is_shown_and_not_its_peers_lost_connections():
    """The culprit closes its connections first, and exits last."""
    script("""
import torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
open(f"pid{rank}", "w").write(str(os.getpid()))
dist.barrier()
if rank == 0:
    dist.barrier()
dist.destroy_process_group()
while os.path.exists("/proc/" + open("pid0").read()):
    time.sleep(0.01)
raise ValueError("the real cause")
""")
    done = ddpctl("run", "--local", 2, "script.py")
    assert done.returncode == 1
    assert done.stderr.count("Traceback") == 1
    assert '[rank 1]     raise ValueError("the real cause")' in done.stderr
    assert done.stderr.endswith("exited with status 1: ValueError: the real cause\n")
    assert "by peer" not in done.stderr


def test_restarts_are_counted_and_bounded():
    script("""
count = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
if count < 2:
    sys.exit(f"try {count}") if rank == 1 else time.sleep(100)
print(os.environ["WORLD_SIZE"])
""")
    done = ddpctl("run", "--local", 3, "--max_restarts", 2, "script.py")
    assert (done.returncode, done.stdout.count("] 3\n")) == (0, 3), done.stderr
    done = ddpctl("run", "--local", 3, "--max-restarts=1", "script.py")
    assert done.returncode == 1
    assert done.stderr.endswith("try 0\n")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--local", 1], "name a script"),
        (["--local", 1, "absent.py"], "cannot read absent.py"),
        (["--local", 1, "--no-python", "absent"], 'no program "absent" on the worker\'s PATH'),
        (["--nnodes", 2, "--exact", "script.py"], "start a cluster and give --workers"),
        (["--local", 1, "--workdir", "absent", "script.py"], "workdir: cannot enter"),
        (["--node-rank=1", "script.py"], "Give --nnodes too"),
        (["--local", 1, "script.py", "\udcff"], "Use UTF-8 text"),
    ],
)
def test_a_wrong_command_line_is_explained(words, complaint):
    script("")
    done = ddpctl("run", *words)
    assert done.returncode != 0
    assert complaint in done.stderr


@pytest.mark.parametrize("end", ["exit", "interrupt", "ddpctl", "ddp-worker", "ddp-launcher"])
def test_the_whole_process_tree_ends_with_the_job(empty_cluster, end):
    command = [BIN / "ddpctl", "run", "--local", 1, script(DAEMONIZE + WAIT), "go"]
    process = empty_cluster.spawn(command, stdout=subprocess.PIPE)
    assert process.stdout.readline() == "[rank 0] waiting\n"
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    assert len(family) == 6
    if end == "exit":
        Path("go").touch()
    elif end == "interrupt":
        process.send_signal(signal.SIGINT)
    else:
        next(each for each in family if each.name() == end).kill()
    assert (process.wait(20) == 0) == (end == "exit")
    wait_for(lambda: all(map(is_gone, family)), "every process to end", timeout=10)


def test_a_local_cluster_is_closed_to_other_users(empty_cluster):
    command = [BIN / "ddpctl", "run", "--local", 1, script(WAIT), "go"]
    process = empty_cluster.spawn(command, stdout=subprocess.PIPE)
    process.stdout.readline()
    family = psutil.Process(process.pid).children(recursive=True)
    ports = [
        (each.name(), port.laddr.ip) for each in family for port in each.net_connections("inet")
    ]
    assert ports == [("ddp-launcher", "127.0.0.1")]  # The ranks' store, as under torchrun.
    words = next(each for each in family if each.name() == "ddp-coordinator").cmdline()
    address = words[words.index("--listen") + 1]
    socket = Path(address.removeprefix("unix:"))
    assert stat.S_IMODE(socket.parent.stat().st_mode) == 0o700
    assert "running" in ddpctl("status", "--coordinator", address).stdout
    Path("go").touch()
    assert process.wait(20) == 0
    assert not socket.exists()


def test_only_workers_that_allow_commands_get_them(cluster):
    cluster.start_worker("careful")
    assert "--allow-commands" in cluster.run("run", script("")).stderr
    start_workers(cluster, "willing")
    assert [
        each["worker"] for each in cluster.ask("run", "--workers", "1-2", "script.py")["members"]
    ] == ["willing"]


def test_the_folder_is_shipped_without_what_git_ignores(cluster, tmp_path):
    start_workers(cluster, "a", "b")
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    (tmp_path / ".gitignore").write_text("*.log\n/project/top\n")
    rules = (
        "\ufeffdata/\r\n!keep.log\r\n/only.txt\r\na/**/deep\r\nb/**\r\n# top.txt\r\n[x-z].txt  \r\n"
    )
    Path(".gitignore").write_bytes(rules.encode())
    names = "top a/top x.log keep.log data/x a/data only.txt a/only.txt"
    names += " a/deep a/c/d/deep b/c y.txt top.txt é.txt"
    for name in names.split():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(os.urandom(700_000))
    script("""
import hashlib, pathlib
files = sorted(str(path) for path in pathlib.Path().rglob("*") if path.is_file())
print(*files, hashlib.md5(open("top.txt", "rb").read()).hexdigest())
""")
    listed = subprocess.check_output(["git", "ls-files", "-zo", "--exclude-standard"], text=True)
    digest = hashlib.md5(Path("top.txt").read_bytes()).hexdigest()
    done = cluster.run("run", "--workers", 2, "script.py")
    assert f"[rank 1] {' '.join(sorted(listed.split(chr(0))[:-1]))} {digest}\n" in done.stdout
    work = tmp_path / "state/ddpctl/work"
    assert not list(work.glob("[!.]*"))

    done = cluster.run("run", script("open('result', 'w').write('kept')"))
    (folder,) = work.glob("[!.]*")
    assert f"are in {folder}" in done.stderr
    assert [path.name for path in folder.iterdir()] == ["result"]

    with Path("big.bin").open("wb") as file:
        file.truncate(10**10)
    assert "big.bin alone has 10.0 GB" in cluster.run("run", "script.py").stderr
    Path(".ddpignore").write_text("big.bin")
    assert cluster.run("run", "script.py").returncode == 0


def test_folders_share_the_room_for_models_and_a_refused_one_takes_none(empty_cluster, tmp_path):
    cluster = empty_cluster
    cluster.start_coordinator("--keep-bytes=5MB")
    Path("data.bin").write_bytes(os.urandom(3_000_000))
    assert "no worker has a GPU" in cluster.run("run", "--set=device=cuda", script("")).stderr
    queued = cluster.ask("run", "--detach", script("print(os.path.getsize('data.bin'))"))["id"]
    assert "Raise its --keep-bytes" in cluster.run("run", "--detach", "script.py").stderr
    start_workers(cluster, "a")
    assert cluster.await_end(queued)["state"] == "succeeded"
    assert "3000000" in log_of(cluster, queued)


def test_commands_run_on_and_folders_last_while_the_coordinator_restarts(empty_cluster, tmp_path):
    cluster = empty_cluster
    cluster.start_coordinator("--state", tmp_path / "db")
    start_workers(cluster, "a", "b")
    words = ["run", "--detach", "--workers", 2, script(WAIT), tmp_path / "go"]
    running, queued = (cluster.ask(*words)["id"] for _ in range(2))
    wait_for(lambda: log_of(cluster, running).count("waiting") == 2, "both ranks to start")
    cluster.coordinator.kill()
    cluster.coordinator.wait()
    (tmp_path / "go").touch()
    cluster.start_coordinator("--state", tmp_path / "db", listen=cluster.address)
    for job in map(cluster.await_end, (running, queued)):
        assert (job["state"], job["generation"]) == ("succeeded", 1)


def test_local_rank_is_the_workers_own_gpu_when_jobs_share_a_host(stand_in, cluster, tmp_path):
    start_workers(cluster, "a", "b", "c")
    gpus = {each["name"]: each["device"]["uuid"] for each in cluster.ask("workers")["workers"]}
    script(
        "print(os.environ['CUDA_VISIBLE_DEVICES'].split(',')[int(os.environ['LOCAL_RANK'])])" + WAIT
    )
    jobs = [
        cluster.ask("run", "--detach", "--workers", n, "script.py", tmp_path / "go") for n in (1, 2)
    ]
    (tmp_path / "go").touch()
    for job in jobs:
        for member in cluster.await_end(job["id"])["members"]:
            assert f"[rank {member['rank']}] {gpus.pop(member['worker'])}" in log_of(
                cluster, job["id"]
            )
    assert not gpus


def test_a_stock_script_spans_hosts(network, empty_cluster):
    cluster = empty_cluster
    cluster.start_coordinator(listen=f"{network.hub_address}:0", prefix=network.enter(network.hub))
    for name in "ab":
        start_workers(cluster, name, prefix=network.enter(network.add_host()[0]))
    script("""
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(total := torch.tensor(rank + 1))
print(total.item(), *map(os.getenv, ["GROUP_RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE"]))
dist.destroy_process_group()
""")
    done = cluster.run("run", "--workers", 2, "script.py")
    assert "[rank 1] 3 1 0 1\n" in done.stdout, done.stderr


def test_the_python_client(cluster, tmp_path):
    start_workers(cluster, "a")
    client = package.Client(cluster.address)
    spec = {"command": [sys.executable, script(WAIT), tmp_path / "go"], "env": {"A": "é: 1"}}
    first, second = client.submit(spec), client.submit(spec, {"name": "other", "priority": -1})
    with pytest.raises(TimeoutError):
        client.wait(first, timeout=0.1)
    assert client.cancel(second)["state"] == "cancelled"
    (tmp_path / "go").touch()
    assert client.wait(first)["state"] == "succeeded"
    assert client.status(first)["spec"]["env"] == {"A": "(hidden)"}
    assert [job["spec"]["name"] for job in client.status()["jobs"]] == ["script.py", "other"]
    with pytest.raises(package.Error, match="unknown key"):
        client.submit({"comand": "x"})
    with pytest.raises(package.Error, match="there is no job"):
        client.wait("9")

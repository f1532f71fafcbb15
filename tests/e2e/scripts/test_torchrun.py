"""torchrun's flags and habits."""

import os
import pty
import signal
import subprocess
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

from harness import BIN, ddpctl, free_port, slow

pytestmark = pytest.mark.usefixtures("project")
BRIEF = timedelta(milliseconds=50)


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def script(text):
    Path("script.py").write_text(f"import os, signal, sys, time\ne = os.environ\n{text}")
    return "script.py"


def test_one_hosts_flags_and_variables_are_taken():
    port = free_port()
    script("print(e['MASTER_PORT'], e['TORCHELASTIC_RUN_ID'], e['WORLD_SIZE'])")
    flags = ["--master_port", port, "--node_rank=0", "--rdzv_backend=c10d", "--nnodes=1:1"]
    done = ddpctl("run", *flags, "script.py", env={"PET_NPROC_PER_NODE": "2", "PET_RDZV_ID": "x"})
    assert f"[rank 1] {port} x 2\n" in done.stdout, done.stderr


def test_logs_go_to_torchruns_files():
    script("print('out'); print('err', file=sys.stderr)")
    flags = ["--log-dir=logs", "-r", "3", "--tee=1:1,2:1", "--local_ranks_filter=0,1"]
    assert ddpctl("run", "--nproc-per-node=3", *flags, "script.py").stdout == "[rank 1] out\n"
    assert [each.read_text() for each in Path("logs").glob("*/attempt_0/*/stderr.log")] == [
        "err\n"
    ] * 3
    assert "as in 0:1" in ddpctl("run", "--tee=4", "script.py").stderr


def talk_to(store):
    """Each answer or kind of error."""
    calls = [
        ("set", "a", "b" * 200_000),
        ("append", "a", "c"),
        ("get", "a"),
        ("add", "n", -2),
        ("get", "n"),
        ("compare_set", "x", "no", "1"),
        ("compare_set", "x", "", "2"),
        ("compare_set", "x", "no", "3"),
        ("compare_set", "x", "2", "4"),
        ("check", ["a", "x"]),
        ("check", ["a", "absent"]),
        ("multi_set", ["p", "q"], ["1", ""]),
        ("multi_get", ["q", "p"]),
        ("wait", ["absent"], BRIEF),
        ("delete_key", "p"),
        ("delete_key", "p"),
        ("num_keys",),
        ("queue_push", "z", "1"),
        ("queue_len", "z"),
        ("queue_pop", "z"),
        ("queue_pop", "z", False),
        ("barrier", "b", 2, BRIEF),
        ("barrier", "b", 2, BRIEF),
    ]
    for name, *arguments in calls:
        try:
            yield getattr(store, name)(*arguments)
        except RuntimeError as error:
            yield type(error)
    yield sorted(store.list_keys())


def test_the_launchers_store_answers_as_pytorchs_and_outlives_rank_0(empty_cluster):
    script("if e['RANK'] == '1': print(e['MASTER_PORT']); time.sleep(100)")
    process = empty_cluster.spawn(
        [BIN / "ddpctl", "run", "--local=2", "script.py"], stdout=subprocess.PIPE
    )
    ours = dist.TCPStore("127.0.0.1", int(process.stdout.readline().split()[-1]), 1)
    theirs = dist.TCPStore("127.0.0.1", 0, 1, is_master=True)
    assert list(talk_to(ours)) == list(talk_to(theirs))


@pytest.mark.parametrize("handles_sigterm", [False, True])
def test_ctrl_c_lets_a_script_save(empty_cluster, handles_sigterm):
    script(f"""
if {handles_sigterm}:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("terminated")))
try:
    print("ready")
    time.sleep(100)
except KeyboardInterrupt:
    print("interrupted")
""")
    process = empty_cluster.spawn(
        [BIN / "ddpctl", "run", "--local=1", "script.py"], stdout=subprocess.PIPE
    )
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert (
        process.stdout.read() == f"[rank 0] {'terminated' if handles_sigterm else 'interrupted'}\n"
    )


def test_breakpoint_works_on_a_terminal(empty_cluster):
    script("x = 6\nif e['RANK'] == '1': breakpoint()\nprint('over')")
    ours, theirs = pty.openpty()
    command = ["setsid", "--wait", "--ctty", BIN / "ddpctl", "run", "--local=2", "script.py"]
    process = empty_cluster.spawn(command, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    seen = b""
    while b"(Pdb)" not in seen:
        seen += os.read(ours, 999)
    os.write(ours, b"x * 7\ncontinue\n")
    with suppress(OSError):
        while more := os.read(ours, 999):
            seen += more
    assert (process.wait(), b"[rank 1] 42" in seen) == (0, True)


def test_shipping_follows_git_and_download_fetches_what_was_written(cluster, tmp_path, monkeypatch):
    cluster.start_worker("a", "--allow-commands")
    (tmp_path / "ignore").write_text(".env\n")
    (tmp_path / "gitconfig").write_text(f"[core]\nexcludesFile = {tmp_path}/ignore\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    for name in (".env", "private", "tracked.log", "untracked.log", "tracked.big", "wanted.log"):
        Path(name).touch()
    script("print(sorted(os.listdir())); os.mkdir('out'); open('out/model', 'w').write('trained')")
    assert "'.env'" not in cluster.run("run", "script.py").stdout

    subprocess.run("git init -q && git add tracked.*", shell=True, check=True)
    Path(".git/info/exclude").write_text("private\n*.log\n*.py\n.ddpignore\n")
    Path(".ddpignore").write_text("*.big\n!wanted.log\n")
    assert "['script.py', 'tracked.log', 'wanted.log']" in cluster.run("run", "script.py").stdout
    fetched = cluster.ask("download", 2, tmp_path / "fetched")["files"]
    assert [each["name"] for each in fetched] == ["out/model"]
    assert (tmp_path / "fetched/out/model").read_text() == "trained"


@pytest.mark.parametrize("way", ["static", slow("c10d")])
def test_a_command_line_for_two_hosts(network, empty_cluster, way):
    script("""
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(total := torch.tensor(dist.get_rank() + 1))
print("total", total.item())
dist.destroy_process_group()
""")
    hosts, processes = [network.add_host() for _ in range(2)], []
    for rank, (host, address) in enumerate(hosts):
        flags = [
            "--nnodes=2",
            f"--node_rank={rank}",
            f"--master_addr={hosts[0][1]}",
            "--master_port=29411",
        ]
        if way == "c10d":
            flags = [
                "--nnodes=2:3",
                "--rdzv-backend=c10d",
                f"--rdzv-endpoint={hosts[0][1]}:29411",
                "--rdzv-id=7",
            ]
            flags += [
                f"--rdzv-conf=is_host={1 - rank},last_call_timeout=1",
                f"--local-addr={address}",
            ]
        command = [
            *network.enter(host),
            BIN / "ddpctl",
            "run",
            *flags,
            "--env=GLOO_SOCKET_IFNAME=eth0",
            "script.py",
        ]
        processes.append(
            empty_cluster.spawn(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        )
    for process in processes:
        output, errors = process.communicate()
        assert (process.returncode, output) == (0, "total 3\n"), errors
        assert f"store at {hosts[0][1]}:29411" in errors

"""A job that Landlock confines loads the libraries that its worker can, and gains no more."""

import ctypes
import shutil
import subprocess
import sys

import pytest

from harness import BIN, STAND_IN, Job

LOADER = """
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
__attribute__((constructor)) static void load(void) {
  if (!dlopen("%s", RTLD_NOW)) fputs(dlerror(), stderr), exit(1);
}
"""
TRIES = """
import ctypes, sys
for name in sys.argv[1:]:
    try:
        ctypes.CDLL(name) if ".so" in name else open(name).close()
        print("got", name)
    except OSError:
        print("denied", name)
"""


@pytest.fixture(autouse=True)
def landlock():
    create_ruleset, version = 444, 1
    if ctypes.CDLL(None).syscall(create_ruleset, None, 0, version) < 2:
        pytest.skip("this kernel has no Landlock")


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def library(path, needs=(), runpath=(), loads=None):
    """Compiles one. `loads` is a name that it opens with dlopen."""
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", write(path), "-Wl,--no-as-needed"]
    command += [flag for need in needs for flag in (f"-L{need.parent}", f"-l:{need.name}")]
    command += [f"-Wl,-rpath,{folder}" for folder in runpath]
    subprocess.run(command, input=LOADER % loads if loads else "", text=True, check=True)
    return path


def readable(cluster, folder, names, *flags, job_env=None, **options):
    """Those of the libraries and files that a confined command can load or open."""
    work = write(folder / "work/tries.py", TRIES).parent
    roots = ("--read-root", work, "--read-root", sys.prefix, "--read-root", sys.base_prefix)
    cluster.start_worker("a", "--device=cpu", "--allow-commands", *roots, *flags, **options)
    spec = {"command": ["python3", "tries.py", *map(str, names)], "env": job_env or {}}
    done = cluster.run("submit", Job.write(work, spec).path)
    assert done.returncode == 0, done.stderr
    return [name for name in names if f"got {name}\n" in done.stdout]


def test_the_gpu_library_finds_cudnn_as_wheels_lay_it_out(stand_in, cluster, job, tmp_path_factory):
    # The real libraries have other version numbers, so the loader cannot fall back on them.
    opt = tmp_path_factory.mktemp("opt")
    (link := opt / "nvidia/cuda_nvrtc/lib/libnvrtc.so.0").parent.mkdir(parents=True)
    link.symlink_to(library(opt / "store/libnvrtc.so.0.1"))
    library(
        opt / "nvidia/cudnn/lib/libcudnn_graph.so.0",
        runpath=["$ORIGIN/../../cuda_nvrtc/lib"],
        loads=link.name,
    )
    cudnn = library(
        opt / "nvidia/cudnn/lib/libcudnn.so.0", runpath=["$ORIGIN"], loads="libcudnn_graph.so.0"
    )
    needs = [cudnn, STAND_IN / "libddp_cuda_stand_in.so"]
    library(opt / "ddpctl/lib/libddp_cuda.so", needs, [need.parent for need in needs])
    driver = library(opt / "driver/libcuda.so.1").parent
    (programs := opt / "ddpctl/bin").mkdir()
    for name in ("ddp-worker", "ddp-trainer"):
        shutil.copy(BIN / name, programs)

    command = ["env", "-u", "DDP_CUDA_LIBRARY", programs / "ddp-worker", "--name=a", "--device=0"]
    command += ["--coordinator", cluster.address, "--write-root", job.scratch]
    cluster.spawn(command, env={"LD_LIBRARY_PATH": str(driver)})
    cluster.await_worker("a")
    done = cluster.run(*job.arguments({"device": "cuda", "steps": 1, "data.test": ""}))
    assert done.returncode == 0, done.stderr


def test_the_folders_of_ld_so_conf_are_readable(cluster, tmp_path):
    if subprocess.run(["unshare", "--mount", "true"]).returncode != 0:
        pytest.skip("a mount namespace needs root")
    folder = library(tmp_path / "vendor/lib/libvendor.so.1").parent
    write(tmp_path / "conf.d/vendor.conf", f"# The vendor's\n  {folder}/  # libraries\n")
    unused = write(tmp_path / "unused/file")
    write(tmp_path / "conf.d/unused.conf.off", str(unused.parent))
    write(tmp_path / "ld.so.conf", f"include ld.so.conf.d/*.conf {tmp_path}/conf.d/*.conf\n")
    script = """
        mount -t tmpfs tmpfs /var/cache
        mount --bind "$0/ld.so.conf" /etc/ld.so.conf
        /sbin/ldconfig -X -C "$0/ld.so.cache"
        mount --bind "$0/ld.so.cache" /etc/ld.so.cache
        exec "$@"
    """
    prefix = ("unshare", "--mount", "sh", "-ec", script, tmp_path)
    names = ["libvendor.so.1", unused]
    assert readable(cluster, tmp_path, names, prefix=prefix) == ["libvendor.so.1"]


def test_nccls_plugins_and_files_are_readable_but_not_their_neighbours(cluster, tmp_path):
    fabric = library(tmp_path / "efa/libfabric.so.0")
    net = library(tmp_path / "net/libnccl-net-ofi.so", [fabric], [fabric.parent])
    tuner, profiler = (library(tmp_path / f"nccl/{name}.so") for name in ("tuner", "profiler"))
    topology, graph, overruled, other = (
        write(tmp_path / "nccl" / name) for name in ("topology", "graph", "overruled", "other")
    )
    settings = f"NCCL_TUNER_PLUGIN={tuner}\nNCCL_TOPO_FILE={topology}\n"
    settings += f"NCCL_GRAPH_FILE={overruled}\n#NCCL_ENV_PLUGIN={other}\n"
    conf = write(tmp_path / "nccl/conf", settings)
    env = {"NCCL_CONF_FILE": conf, "NCCL_NET_PLUGIN": f"spcx,{net}", "NCCL_GRAPH_FILE": graph}
    env |= {"NCCL_PROFILER_PLUGIN": profiler}
    wanted = [net, tuner, profiler, conf, topology, graph]
    job_env = {"NCCL_TOPO_FILE": str(other)}
    names = [*wanted, overruled, other]
    assert readable(cluster, tmp_path, names, env=env, job_env=job_env) == wanted


def test_what_a_job_could_have_written_opens_nothing(cluster, tmp_path):
    private = [write(tmp_path / f"private{index}/file") for index in range(5)]
    shared = tmp_path / "shared"
    conf = write(shared / "conf", f"NCCL_TOPO_FILE={private[0]}\n")
    plugin = library(shared / "net.so", runpath=[private[1].parent])
    (shared / "lib").symlink_to(private[2].parent)
    (shared / "libnccl-tuner.so").symlink_to(private[3])
    (shared / "topology").symlink_to(private[4])
    (graph := tmp_path / "graph").symlink_to(shared / "topology")
    env = {"NCCL_CONF_FILE": conf, "NCCL_NET_PLUGIN": plugin, "NCCL_GRAPH_FILE": graph}
    env |= {"LD_LIBRARY_PATH": f"{shared}:{shared}/lib"}
    names = [plugin, *private]
    assert readable(cluster, tmp_path, names, "--write-root", shared, env=env) == [plugin]


def test_a_worker_whose_jobs_would_lack_a_library_does_not_start(stand_in, cluster, tmp_path):
    hidden = library(tmp_path / "hidden/libextra.so")
    needs = [STAND_IN / "libddp_cuda_stand_in.so"]
    gpu_library = library(tmp_path / "gpu/libddp_cuda.so", needs, [STAND_IN], loads=hidden)
    flags = ("--device=0", "--read-root", gpu_library.parent, "--read-root", STAND_IN)
    env = {"DDP_CUDA_LIBRARY": gpu_library}
    cluster.start_worker("a", *flags, env=env, wait=False, stderr=subprocess.PIPE)
    said = cluster.workers["a"].communicate(timeout=30)[1]
    assert f"{hidden}: cannot open shared object file" in said
    assert "--read-root" in said
    cluster.start_worker("b", *flags, "--read-root", hidden.parent, env=env)

"""Checks ddpctl on this host's GPU, the most important parts first, and writes one report.

Each part is a process of its own with a time limit, so that it survives the others' failures.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from compare import ROOT

BIN = ROOT / "build/bin"
LENET = ROOT / "examples/lenet/job.yaml"
SCRIPT = ROOT / "bench/gpu_script.py"
# A stand-in for the GPU is slow, so a rehearsal trains little and tests nothing.
REHEARSAL = ["global_batch=8", "micro_batch=4", "data.test=", "steps=20"]

Options = argparse.Namespace


def require(holds: bool, failure: str) -> None:
    if not holds:
        sys.exit(failure)


def output_of(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    require(done.returncode == 0, done.stdout + done.stderr)
    return done.stdout


@contextmanager
def submission(options: Options, *settings: str) -> Iterator[tuple[list[str], Path]]:
    """The command that trains the example on the GPU, and its output folder."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "out"
        command = [str(BIN / "ddpctl"), "submit", str(LENET), "--local=auto"]
        every = ["device=cuda", f"output={output}", *(REHEARSAL * options.rehearse), *settings]
        yield [*command, *(f"--set={each}" for each in every)], output


def train(options: Options, *settings: str) -> Any:
    with submission(options, *settings) as (command, output):
        output_of(*command)
        return json.loads((output / "result.json").read_text())


def kernels(_options: Options) -> None:
    """Every kernel against the CPU"""
    done = subprocess.run([BIN / "ddpctl", "doctor", "--json"], stdout=subprocess.PIPE, check=False)
    diagnosis = json.loads(done.stdout)
    cuda = diagnosis["cuda"]
    require(bool(cuda.get("gpus")), f"no GPU: {cuda.get('problem')}")
    print(*(f"{key} {cuda[key]}" for key in ("toolkit", "cudnn", "cublas", "nccl")), sep=", ")
    for gpu, test in zip(cuda["gpus"], diagnosis["self_tests"], strict=True):
        print(f"\n{gpu['name']}\n```\n{test['output'].strip()}\n```")
    require(done.returncode == 0, "a self-test failed")


def lenet(options: Options) -> None:
    """LeNet through `ddpctl submit`"""
    start = time.monotonic()
    result = train(options)
    print(
        f"{result['steps']} steps in {result['train_seconds']:.2f} s,",
        f"{result['samples_per_second']:,.0f} samples a second;",
        f"{time.monotonic() - start:.1f} s for the command, on {result['fingerprint']}.",
    )
    if not options.rehearse:
        print(f"Test accuracy {result['test_accuracy']:.2%}.")
        require(result["test_accuracy"] >= 0.88, "that is below 88%")


def digests(options: Options) -> None:
    """Repeatable digests, and the CPU's loss"""
    tolerances = {"fp32": 1e-4, "tf32": 0.01, "bf16": 0.05}
    expected = train(options, "steps=20", "device=cpu")["train_loss"]
    for precision, tolerance in tolerances.items():
        first, second = (train(options, "steps=20", f"precision={precision}") for _ in "12")
        loss, digest = first["train_loss"], first["weights_digest"]
        print(f"- {precision}: loss {loss:.6f} (CPU {expected:.6f}), digest {digest}")
        require(digest == second["weights_digest"], "a second run gave other weights")
        require(abs(loss - expected) <= tolerance, "the loss differs from the CPU's")


def nccl(_options: Options) -> None:
    """NCCL's calls on one rank, inside a graph"""
    print(output_of(BIN / "ddp-trainer", "nccl-test", "cuda:0"), end="")


def descendants(pid: int) -> Iterator[int]:
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in map(int, children.read_text().split()):
            yield child
            yield from descendants(child)


def kill(options: Options) -> None:
    """A killed trainer"""
    steps, every = (200, 10) if options.rehearse else (6000, 500)
    settings = f"steps={steps}", f"checkpoint.every_steps={every}"
    expected = train(options, *settings)["weights_digest"]
    with submission(options, *settings) as (command, output):
        job = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        while job.poll() is None and not any(output.glob("checkpoints/[!.]*")):
            time.sleep(0.005)
        names = {pid: Path(f"/proc/{pid}/comm").read_text() for pid in descendants(job.pid)}
        for pid in (pid for pid, name in names.items() if name == "ddp-trainer\n"):
            os.kill(pid, signal.SIGKILL)
        require(job.wait() == 0, "the job failed")
        result = json.loads((output / "result.json").read_text())
    resumed = int(result["plan"].get("first_step", 0))
    require(resumed > 0, "the job did not go on from a checkpoint")
    require(result["weights_digest"] == expected, "it ended with other weights")
    print(f"It went on from step {resumed} of {steps}, to the undisturbed digest {expected}.")


def script_results(*commands: list[object]) -> list[Any]:
    with ThreadPoolExecutor() as pool:
        outputs = pool.map(lambda words: output_of(*words), commands)
    return [json.loads(text[text.index("{") : text.index("}") + 1]) for text in outputs]


def script(options: Options) -> None:
    """A `ddpctl.Job` script"""
    device = "cpu" if options.rehearse else "cuda"
    run, alone = script_results(
        [BIN / "ddpctl", "run", "--local=1", f"--set=device={device}", SCRIPT, device],
        [sys.executable, SCRIPT, device],
    )
    print(
        f"On {run['device']}: digest {run['digest']}, {run['difference']:.1e} from plain PyTorch."
    )
    require(run["device"] == device, f"it did not run on {device}")
    require(run["digest"] == alone["digest"], "plain python gave another digest")
    require(run["difference"] < 1e-4, "that is too far")


def script_ranks(options: Options) -> None:
    """A script's sum and shards over NCCL"""
    device, library = ("cpu", "gloo") if options.rehearse else ("cuda", "nccl")
    gpus = count_gpus(options)
    # With one GPU, the ranks of three CPU workers share it.
    workers = ["--local=gpu"] if gpus > 1 else ["--local=3", "--set=device=cpu"]
    if gpus == 1:
        workers.append("--env=CUDA_VISIBLE_DEVICES=0")
    run = [BIN / "ddpctl", "run", *workers, f"--env=DDP_TRANSPORT={library}", SCRIPT, device]
    modes = {"unsharded": [], "optimizer": ["--shard=optimizer"], "weights": ["--shard=weights"]}
    alone, *runs = script_results(
        [sys.executable, SCRIPT, device], *([*run, *flags] for flags in modes.values())
    )
    for mode, each in zip(modes, runs, strict=True):
        print(f"- {mode}: digest {each['digest']}, {each['difference']:.1e} from plain PyTorch")
        require(each["digest"] == alone["digest"], "one rank gave another digest")


def checksums(*commands: list[object]) -> set[float]:
    """Of all ranks of all commands."""

    def of(command: list[object]) -> list[str]:
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
        require(done.returncode == 0, done.stderr)
        return re.findall(r'"checksum": ([^,}]+)', done.stderr)

    with ThreadPoolExecutor() as pool:
        return {float(each) for found in pool.map(of, commands) for each in found}


def count_gpus(options: Options) -> int:
    return 0 if options.rehearse else len(output_of("nvidia-smi", "-L").splitlines())


def trainers(options: Options) -> None:
    """Lightning and Trainer under `--exact`"""
    gpus = count_gpus(options)
    # With one GPU, the ranks of two CPU workers share it, which NCCL refuses.
    sharing = ["--set=device=cpu", "--env=CUDA_VISIBLE_DEVICES=0", "--env=DDP_TRANSPORT=host"]
    run = [BIN / "ddpctl", "run", "--exact", "--world-size=2", *(sharing * (gpus < 2))]
    for name in ("lightning", "transformers"):
        if find_spec(name) is None:
            print(f"- {name}: not installed")
            continue
        words = [ROOT / "bench/trainer_script.py", name, "lenet", "--steps=8"]
        words.append("--device=cuda" if gpus else "--device=cpu")
        found = checksums(*([*run, f"--local={workers}", *words] for workers in (1, 2)))
        print(f"- {name}: checksum", *found)
        require(len(found) == 1, "one rank and two gave other weights")


def world_size(options: Options) -> None:
    """DDP under `--world-size`"""
    gpus = count_gpus(options)
    device = "cuda" if gpus else "cpu"
    run = [BIN / "ddpctl", "run", "--world-size=2", f"--set=device={device}"]
    script = ROOT / "bench/gpu_ddp_script.py", device
    counts = 1, 1 if gpus == 1 else 2
    found = checksums(*([*run, f"--local={workers}", *script] for workers in counts))
    print(f"On {counts[0]} and {counts[1]} workers: checksum", *found)
    require(len(found) == 1, "the ranks or the runs ended with other weights")


def benchmarks(options: Options) -> None:
    """Speed beside PyTorch"""
    rehearsal = ["--works=mlp", "--steps=1", "--peer-on-cpu"] * options.rehearse
    command = [sys.executable, str(ROOT / "bench/gpu.py"), f"--rounds={options.rounds}"]
    os.execv(sys.executable, [*command, *rehearsal])


PARTS: dict[str, Callable[[Options], None]] = {
    part.__name__: part
    for part in (
        kernels,
        lenet,
        digests,
        nccl,
        kill,
        script,
        script_ranks,
        trainers,
        world_size,
        benchmarks,
    )
}


def run_part(name: str, seconds: float) -> tuple[bool, str]:
    """Whether it passed, and all that it printed, even if it hung."""
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-u", __file__, *sys.argv[1:], f"--inside={name}"]
        part = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        with suppress(subprocess.TimeoutExpired):
            part.wait(seconds)
        ending = "" if part.returncode is not None else f"\nStopped after {seconds:.0f} s.\n"
        with suppress(ProcessLookupError):
            os.killpg(part.pid, signal.SIGKILL)
        passed = part.wait() == 0
        log.seek(0)
        return passed, log.read() + ending


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--minutes", type=float, default=8, help="for everything")
    parser.add_argument("--rounds", type=int, default=1, help="of the benchmarks")
    parser.add_argument("--rehearse", action="store_true", help="on the tests' stand-in for a GPU")
    parser.add_argument("--inside", choices=PARTS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        PARTS[options.inside](options)
        return
    # PyTorch's wheels bring NVIDIA's libraries, where the host may have none of its own.
    folders = [*sorted(map(str, Path(sysconfig.get_path("purelib")).glob("nvidia/*/lib")))]
    folders += filter(None, [os.environ.get("LD_LIBRARY_PATH")])
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(folders)
    deadline = time.monotonic() + 60 * options.minutes
    failed = []
    with options.report.open("w") as report:
        title = "# A rehearsal, on no GPU\n" if options.rehearse else "# ddpctl on this GPU\n"
        print(title, file=report)
        for name in options.parts:
            start = time.monotonic()
            # One that hangs must leave time for the rest.
            share = 1 if name == options.parts[-1] else 1 / 4
            passed, text = run_part(name, max(deadline - start, 0) * share)
            failed += [name] * (not passed)
            verdict = f"{'passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s"
            for file in (report, sys.stdout):
                print(f"## {PARTS[name].__doc__}: {verdict}\n\n{text}", file=file, flush=True)
    require(not failed, f"FAILED: {', '.join(failed)}. See {options.report}.")
    print(f"All passed. See {options.report}.")


if __name__ == "__main__":
    main()

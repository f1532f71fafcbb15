"""More workers: their speed, their traffic, and a projection beyond what can be run here."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median

from cluster import CORES, Cluster
from compare import Findings, Row, ratios

MICRO_BATCHES = 16
# The projection's assumptions: ResNet-18 at 224², and a GPU's network card.
GRADIENT_BYTES = 4 * 11_690_000
COMPUTE_SECONDS = 0.05
BYTES_A_SECOND = 25e9
SECONDS_A_MESSAGE = 5e-6


def rate(cores: list[int]) -> float:
    """examples/lenet, with a one-thread worker on each of `cores`."""
    with ExitStack() as stack:
        settings = [f"--set=workers={len(cores)}", f"--set=epochs={2 * len(set(cores))}"]
        return float(Cluster(stack, cores).submit(*settings)["result"]["samples_per_second"])


def speed(rounds: int) -> Findings:
    one, two, eight, unrelated = [], [], [], []
    for _ in range(rounds):
        one.append(rate(CORES[:1]))
        two.append(rate(CORES))
        with ThreadPoolExecutor() as pool:
            unrelated.append(sum(pool.map(rate, [[core] for core in CORES])))
        eight.append(rate(4 * CORES))

    def text(rates: list[float]) -> str:
        return f"{median(rates):,.0f}/s"

    share = f"{median(ratios(two, unrelated)):.0%} of two unrelated jobs"
    return Findings(
        [
            Row(
                "LeNet on two workers",
                text(two),
                f"{text(one)}, one worker",
                ratios(two, one),
                1.9,
                share,
            ),
            Row(
                "LeNet on eight workers",
                text(eight),
                f"{text(two)}, two workers",
                ratios(eight, two),
                0.7,
            ),
        ]
    )


def traffic(_rounds: int) -> Findings:
    """Bytes are counted, so one run is enough. They include the sync points."""
    counts, most, usual = range(2, MICRO_BATCHES + 1), [], []
    with ExitStack() as stack:
        cluster = Cluster(stack, CORES * (MICRO_BATCHES // 2))
        for count in counts:
            # The ranks share out evenly until their first sync point, which ends this job.
            job = cluster.submit(
                f"--set=workers={count}",
                "--set=steps=8",
                f"--set=micro_batch={256 // MICRO_BATCHES}",
            )
            ring = 2 * (count - 1) / count * 4 * job["plan"]["parameters"] * job["result"]["steps"]
            sent = [member["times"]["sent_bytes"] / ring for member in job["members"]]
            most.append(f"{max(sent):.2f}")
            usual.append(f"{sum(sent) / count:.2f}")
    projection = [["GPUs", "Sent by each", "Messages", "Sum", "Efficiency without overlap"]]
    for gpus in (8, 64, 256, 1024):
        volume, messages = 2 * (gpus - 1) / gpus * GRADIENT_BYTES, 2 * (gpus - 1)
        seconds = volume / BYTES_A_SECOND + messages * SECONDS_A_MESSAGE
        efficiency = COMPUTE_SECONDS / (COMPUTE_SECONDS + seconds)
        projection.append(
            [
                f"{gpus:,}",
                f"{volume / 1e6:.0f} MB",
                f"{messages:,}",
                f"{seconds * 1e3:.1f} ms",
                f"{efficiency:.0%}",
            ]
        )
    counted = [["Workers", *map(str, counts)], ["Busiest", *most], ["Mean", *usual]]
    return Findings(tables={"traffic": counted, "projection": projection})

"""This build's engine beside another commit's, on the benchmarks' models."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from compare import ROOT, ratios, spread
from works import WORKS


def rate_of(trainer: Path, job: Path) -> float:
    with tempfile.TemporaryDirectory() as output:
        command = [str(trainer), "run", "cpu:2", str(job), f"output={output}"]
        subprocess.run(command, check=True, capture_output=True)
        return float(json.loads(Path(output, "result.json").read_text())["samples_per_second"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("others", type=Path, nargs="+", help="another build's ddp-trainer")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=WORKS, nargs="+", default=list(WORKS))
    options = parser.parse_args()
    ours = ROOT / "build/bin/ddp-trainer"
    print("| Work | Samples a second |", *(f"Times {each} |" for each in options.others))
    print("|---" * (2 + len(options.others)) + "|")
    for name in options.only:
        rates: dict[Path, list[float]] = {each: [] for each in (ours, *options.others)}
        with tempfile.TemporaryDirectory() as folder:
            job = WORKS[name].write_job(Path(folder))
            for number in range(options.rounds):
                for trainer in list(rates)[:: -1 if number % 2 else 1]:
                    rates[trainer].append(rate_of(trainer, job))
        gains = (spread(ratios(rates[ours], rates[each]), ".2f") for each in options.others)
        cells = [WORKS[name].title, spread(rates[ours], ",.1f"), *gains]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

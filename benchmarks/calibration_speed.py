"""Times `agent calibrate` against `agent classify` on the same images, and notes peak memory.

python benchmarks/calibration_speed.py CORPUS [--cells 300 10000]
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from agent.site.labels import read_labels


def run(*arguments: object) -> tuple[float, float]:
    """Seconds and peak resident megabytes."""
    command = [sys.executable, "-m", "agent.cli", *map(str, arguments)]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="the folder with cells.csv")
    parser.add_argument("--cells", type=int, nargs="+", default=[300, 10_000])
    options = parser.parse_args()
    records = read_labels(options.corpus / "cells.csv", site="barcelona")
    random.Random(0).shuffle(records)
    print(
        "| cells | classify | calibrate | ratio | calibrate's peak memory |\n|---|---|---|---|---|"
    )
    for cells in options.cells:
        with tempfile.TemporaryDirectory() as scratch:
            images, state = Path(scratch, "images"), Path(scratch, "state")
            for record in records[:cells]:
                (images / record.label).mkdir(parents=True, exist_ok=True)
                (images / record.label / record.path.name).write_bytes(record.path.read_bytes())
            classify, _ = run("classify", images, "--cropped", "--json", "--state", state)
            calibrate, memory = run("calibrate", images, "--state", state)
        ratio = calibrate / classify
        print(f"| {cells} | {classify:.1f} s | {calibrate:.1f} s | {ratio:.2f} | {memory:.0f} MB |")


if __name__ == "__main__":
    main()

"""Times `agent calibrate` against `agent classify` on the same images, and notes peak memory.

python -m benchmarks.calibration_speed CORPUS [--cells 300 10000]
"""

import argparse
import random
import tempfile
from pathlib import Path

from agent.datasets.labels import read_labels
from benchmarks.interfaces import class_folders, measure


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
            images = class_folders(records[:cells], Path(scratch, "images"))
            state = Path(scratch, "state")
            classify, _ = measure("classify", images, "--cropped", "--json", "--state", state)
            calibrate, memory = measure("calibrate", images, "--state", state)
        ratio = calibrate / classify
        print(f"| {cells} | {classify:.1f} s | {calibrate:.1f} s | {ratio:.2f} | {memory:.0f} MB |")


if __name__ == "__main__":
    main()

"""The uncalibrated bundle at each site, as `agent evaluate` measures it: the model card's tables.

python benchmarks/calibration_transfer.py CORPUS [--bundle DIR] [--only raabin ...]
"""

import argparse
import tempfile
from pathlib import Path

from agent.config import Config
from agent.datasets.labels import read_labels
from agent.evaluation.collect import collect, measure_scale
from agent.evaluation.evaluate import finder_figures, measure_cells
from agent.inference.pipeline import open_pipeline
from calibration.report import percent, with_interval

FIVE = ("neutrophil", "lymphocyte", "monocyte", "eosinophil", "basophil")
SETS = {
    "barcelona": ("cells.csv", "test"),
    "hopkins": ("cells.csv", "test"),
    "munich": ("cells.csv", "test"),
    "raabin": ("cells.csv", "external"),
    "bccd": ("fields.csv", "test"),
    "draaslan": ("fields.csv", "external"),
    "rvpbs": ("fields.csv", "external"),
}
COLUMNS = ("accuracy", "balanced_accuracy", "calibration_error", "blast_recall", "false_blasts")


def print_models(title: str, figures: dict) -> None:
    models = {"ensemble": figures} | figures["members"]
    print(f"\n| {title}, {figures['cells']} cells | {' | '.join(COLUMNS)} |")
    print("|---" * (len(COLUMNS) + 1) + "|")
    for name, model in models.items():
        print(f"| {name} | {' | '.join(with_interval(model, c) for c in COLUMNS)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="the folder with cells.csv and fields.csv")
    parser.add_argument("--bundle", type=Path)
    parser.add_argument("--only", nargs="+", choices=SETS, default=list(SETS))
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as state,
        open_pipeline(Config(state=Path(state), bundle=options.bundle)) as pipeline,
    ):
        print(f"Bundle {pipeline.bundle.id}")
        for site in options.only:
            table, split = SETS[site]
            records = read_labels(options.corpus / table, site=site, split=split)
            found = collect(pipeline, records, {site: measure_scale(pipeline, records)})
            if found.matching.frames:
                finder = finder_figures(found.matching)
                print(
                    f"\nFinder on {site}: recall {with_interval(finder, 'recall')}, "
                    f"precision {with_interval(finder, 'precision')}"
                )
            elif found.missed:
                print(f"\nNo result for {percent(len(found.missed) / len(records))} of {site}")
            figures, _ = measure_cells(pipeline.classifier, found.cells)
            if figures["cells"]:
                print_models(site, figures)
            if site == "raabin":
                five, _ = measure_cells(pipeline.classifier, found.cells, FIVE)
                print_models("raabin, five classes only", five)


if __name__ == "__main__":
    main()

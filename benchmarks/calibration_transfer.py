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
    "munich15": ("cells.csv", "test"),
    "marrow": ("cells.csv", "test"),
    "raabin": ("cells.csv", "external"),
    "jiangxi": ("cells.csv", "external"),
    "bccd": ("fields.csv", "test"),
    "rvpbs": ("fields.csv", "external"),
    "draaslan": ("fields.csv", "external"),
    "pig": ("fields.csv", "test"),
}
# Of the cells of some classes, the share that is given a label.
CALLED = {
    "blast recall": (("blast",), "blast"),
    "lymphocytes and monocytes called blast": (("lymphocyte", "monocyte"), "blast"),
    "lymphocytes called reactive": (("lymphocyte",), "reactive_lymphocyte"),
    "erythroblast recall": (("erythroblast",), "erythroblast"),
}


def print_models(title: str, figures: dict) -> None:
    members = ", ".join(
        f"{name} {percent(m['accuracy'])}" for name, m in figures["members"].items()
    )
    print(f"{title} ({figures['cells']}): accuracy {with_interval(figures, 'accuracy')}; {members}")
    print(f"  calibration error {percent(figures['calibration_error'])}")
    rows = dict(zip(figures["classes"], figures["confusion"], strict=True))
    for what, (classes, label) in CALLED.items():
        if label in rows and (cells := sum(sum(rows.get(name, ())) for name in classes)):
            called = sum(rows[name][figures["classes"].index(label)] for name in classes)
            print(f"  {what}: {percent(called / cells)} ({called} of {cells})", flush=True)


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
                for kind, stage in (("", "Found"), ("counted_", "Counted")):
                    print(
                        f"{stage} on {site}, {finder['boxes']} boxes: "
                        f"recall {with_interval(finder, f'{kind}recall')}, "
                        f"precision {with_interval(finder, f'{kind}precision')}"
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

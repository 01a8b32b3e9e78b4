"""How well cells that overlapping fields repeat are merged, and whether distinct ones ever are.

python -m benchmarks.repeats CORPUS
"""

import argparse
import csv
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import cv2
import numpy as np

from agent.cases.repeats import Atlas
from agent.config import Config
from agent.pipeline import open_pipeline
from agent.vision.frame import Frame


def add_field(atlas, survey, width, name):
    view = atlas.view_of(survey, width)
    merged = atlas.repeats(view).earlier_ids
    view.ids = [merged.get(index, f"{name}-{index}") for index in range(len(view.cells))]
    atlas.add(view)
    return merged


def photograph(pixels, corner, size, rng):
    """A window of a field, with its own focus, exposure, colour, vignette, noise and JPEG."""
    (left, top), (width, height) = corner, size
    window = pixels[top : top + height, left : left + width].astype(np.float32)
    window = cv2.GaussianBlur(window, (0, 0), rng.uniform(0.3, 0.004 * width))
    across, down = np.linspace(-1, 1, width), np.linspace(-1, 1, height)[:, None]
    light = (1 - 0.08 * (across**2 + down**2))[..., None] * rng.uniform(0.95, 1.05, 3)
    window = window * light * rng.uniform(0.85, 1.05) + rng.normal(0, 3, window.shape)
    bgr = np.clip(window, 0, 255).astype(np.uint8)[..., ::-1]
    return Frame(cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes())


def overlapping_pairs(pipeline, files, seed=0):
    """Photograph each field twice, with 30% to 100% of the area in common."""
    rng, tally = np.random.default_rng(seed), Counter()
    for file in files:
        whole = Frame.read(file)
        pixels = whole.pixels(1000 / whole.width)
        full = np.array(pixels.shape[1::-1])
        size = (full * 0.69).astype(int)
        corners = rng.integers(0, full - size + 1, (2, 2))
        atlas, surveys = Atlas(), []
        for corner in corners:
            usual = surveys[0].um_per_px if surveys else None
            surveys.append(
                pipeline.analyse(
                    photograph(pixels, corner, size, rng), usual_um_per_px=usual
                ).survey
            )
        if not all(survey.sightings for survey in surveys):
            continue
        add_field(atlas, surveys[0], size[0], "first")
        merged = add_field(atlas, surveys[1], size[0], "second")
        dx, dy = corners[1] - corners[0]
        for index, seen in enumerate(surveys[1].sightings):
            same = [
                f"first-{other}"
                for other, was in enumerate(surveys[0].sightings)
                if np.hypot(seen.x + dx - was.x, seen.y + dy - was.y)
                < max(seen.diameter, was.diameter) / 2
            ]
            tally["repeats"] += bool(same)
            tally["merged"] += merged.get(index) in same
            tally["wrong"] += index in merged and merged[index] not in same
    return tally


def merges_within(pipeline, files):
    """Pairs of (file, x, y) that were merged when these captures were made one case."""
    atlas, pairs, places, usual = Atlas(), [], {}, None
    for file in files:
        frame = Frame.read(file)
        survey = pipeline.survey(frame, usual_um_per_px=usual)
        usual = usual or survey.measured_um_per_px
        for index, seen in enumerate(survey.sightings):
            places[f"{file}-{index}"] = str(file), round(seen.x), round(seen.y)
        if survey.sightings:
            merged = add_field(atlas, survey, frame.width, file)
            pairs += [(places[f"{file}-{index}"], places[was]) for index, was in merged.items()]
    return pairs


def read_table(file):
    with file.open() as table:
        return list(csv.DictReader(table))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    corpus = parser.parse_args().corpus
    fields, patients = defaultdict(set), defaultdict(list)
    for row in read_table(corpus / "fields.csv"):
        if row["site"] in ("bccd", "rvpbs") and row["split"] != "train":
            fields[row["site"]].add(corpus / row["path"])
    for row in read_table(corpus / "cells.csv"):
        if row["site"] == "hopkins" and row["split"] == "test":
            patients[row["patient"]].append(corpus / row["path"])
    with tempfile.TemporaryDirectory() as state, open_pipeline(Config(state=state)) as pipeline:
        for site, files in fields.items():
            print(site, dict(overlapping_pairs(pipeline, sorted(files))), flush=True)
        pairs = [pair for files in patients.values() for pair in merges_within(pipeline, files)]
        print(f"hopkins: {len(pairs)} merged among {sum(map(len, patients.values()))} captures")
        for pair in pairs:
            print(*pair[0], *pair[1])


if __name__ == "__main__":
    main()

"""Photographing a field more than once, and merging its cells as the daemon does."""

import cv2
import numpy as np

from agent.cases.repeats import RepeatIndex
from agent.vision.frame import Frame


def add_field(repeat_index, detected, width, name):
    view = repeat_index.view_of(detected, width)
    merged = repeat_index.repeats(view).earlier_ids
    view.ids = [merged.get(index, f"{name}-{index}") for index in range(len(view.cells))]
    repeat_index.add(view)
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


def merges_within(pipeline, files):
    """Pairs of (file, x, y) that were merged when these captures were made one case."""
    repeat_index, pairs, places = RepeatIndex(), [], {}
    for file in files:
        frame = Frame.read(file)
        detected = pipeline.analyse(frame).detected
        for index, seen in enumerate(detected.detections):
            places[f"{file}-{index}"] = str(file), round(seen.x), round(seen.y)
        if detected.detections:
            merged = add_field(repeat_index, detected, frame.width, file)
            pairs += [(places[f"{file}-{index}"], places[was]) for index, was in merged.items()]
    return pairs

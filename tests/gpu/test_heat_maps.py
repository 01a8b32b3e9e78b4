"""Grad-CAM on the doubled GPU's half-precision feature maps."""

import numpy as np

from agent.config import Config
from agent.demo.smear import Microscope
from agent.inference.pipeline import open_pipeline
from agent.vision.frame import Frame


def test_both_back_ends_give_the_same_heat_map(rules, pipeline, tmp_path):
    frame = Frame(Microscope().single_cell("eosinophil").jpeg())
    config = Config(state=tmp_path, inference={"backend": "tensorrt", "max_batch": 1})
    with open_pipeline(config) as doubled:
        assert doubled.backend.precision == "fp16"
        half, full = (each.analyse(frame).cells[0].attention for each in (doubled, pipeline))
    np.testing.assert_allclose(half.heat_map, full.heat_map, atol=0.03)

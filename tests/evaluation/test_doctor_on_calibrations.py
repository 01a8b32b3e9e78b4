import shutil

from agent.config import Config
from agent.doctor.inference import check_inference


def test_a_sound_a_mismatched_and_a_damaged_calibration_are_told_apart(drawn_site, tmp_path):
    def examine(**settings):
        return list(check_inference(Config(state=tmp_path, **settings)))[-1]

    shutil.copytree(drawn_site.state, tmp_path, dirs_exist_ok=True)
    assert examine().result == "ok"
    other_objective = examine(um_per_px=0.5)
    assert other_objective.result == "failed" and "scale" in other_objective.detail
    next(tmp_path.glob("calibrations/*/arrays.npz")).write_bytes(b"")
    damaged = examine()
    assert damaged.result == "failed" and "damaged" in damaged.detail
    assert "agent calibrate" in damaged.remedy

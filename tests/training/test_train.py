import json
import subprocess
import sys

import pytest

pytest.importorskip("torch", reason="needs the `train` extra")

from agent.models.bundle import Bundle

SMALL_TEACHER = {"architecture": "test_resnet", "weights": None, "options": None, "length": 0.3}


def test_a_killed_run_resumes_and_its_bundle_classifies(agent, drawn_labels, recipe_file, tmp_path):
    members = {"efficientnet": None, "shufflenet": None, "mobilenet": {"rate": 3e-4}}
    recipe = recipe_file(members=members, teacher=None, epochs=6, batch=16, augmentation=0.2)
    out = tmp_path / "bundle"
    arguments = ["train", recipe, "--data", drawn_labels / "cells.csv", "--out", out, "--refine"]
    command = [sys.executable, "-m", "agent.cli", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as first:
        reported = any("members: step" in line for line in first.stderr)
        first.kill()
    assert reported
    assert list(out.iterdir()) == []

    assert "resuming after step" in agent(*arguments).stderr
    manifest = Bundle.open(out).manifest
    assert set(manifest.classes) == {"neutrophil", "lymphocyte", "blast", "platelet"}
    assert list(manifest.members) == ["mobilenet"]
    figures = agent("evaluate", drawn_labels / "cells.csv", "--bundle", out, "--json").stdout
    assert json.loads(figures)["accuracy"] >= 0.9
    assert not list(tmp_path.rglob("*.pt"))

    refused = agent(*arguments, check=False)
    assert "already holds a bundle" in refused.stderr


def test_all_members_train_under_a_teacher(agent, drawn_labels, recipe_file, tmp_path):
    scratch = {"weights": None}
    members = {"mobilenet": scratch, "efficientnet": scratch}
    recipe = recipe_file(members=members, teacher=SMALL_TEACHER, epochs=0.3, batch=8, input_px=64)
    data = [
        word for name in ("cells", "fields") for word in ("--data", drawn_labels / f"{name}.csv")
    ]
    log = agent("train", recipe, *data, "--out", tmp_path / "bundle").stderr
    assert "teacher: step" in log
    manifest = Bundle.open(tmp_path / "bundle").manifest
    assert set(manifest.networks) == {"mobilenet", "efficientnet", "shufflenet", "finder"}
    assert "artefact" in manifest.classes
    cell = agent("classify", drawn_labels / "1.jpg", "--json", "--bundle", tmp_path / "bundle")
    assert set(json.loads(cell.stdout)["probabilities"]) == set(manifest.classes)


def test_the_finder_recipe_replaces_only_the_finder(agent, drawn_labels, recipe_file, tmp_path):
    recipe = recipe_file(recipe="finder", steps=3, batch=16)
    data = [
        word for name in ("cells", "fields") for word in ("--data", drawn_labels / f"{name}.csv")
    ]
    agent("train", recipe, *data, "--out", tmp_path / "bundle")
    before, after = (Bundle.open(b).manifest.sha256 for b in (None, tmp_path / "bundle"))
    assert [name for name in before if before[name] != after[name]] == ["finder.onnx"]

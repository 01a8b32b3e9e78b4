import os

import pytest

from agent.system.files import atomic, write_atomic


def test_content_is_synced_before_the_rename_and_its_folder_after(tmp_path, monkeypatch):
    target, seen = tmp_path / "file", []
    monkeypatch.setattr(os, "fsync", lambda _: seen.append(target.exists()))
    write_atomic(target, b"new", 0o600)
    assert seen == [False, True]
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (b"new", 0o600)


@pytest.mark.parametrize("folder", [False, True])
def test_a_failure_leaves_the_old_content_and_nothing_else(tmp_path, folder):
    (target := tmp_path / "file").write_text("old")
    with pytest.raises(KeyError), atomic(target) as partial:
        partial.mkdir() if folder else partial.touch()
        raise KeyError
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]

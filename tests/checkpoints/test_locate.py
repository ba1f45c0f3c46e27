"""Telling hub names from paths."""

from ipu_t5.checkpoints.locate import hub_name

NAME = "someone/model"


def test_hub_names_are_told_from_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs" / "mrpc").mkdir(parents=True)
    assert [hub_name(name) for name in (NAME, "t5-small", "t5-small@v1")] == [
        NAME,
        "google-t5/t5-small",
        "google-t5/t5-small@v1",
    ]
    paths = ("runs/mrpc", "runs/mrcp", "a/b/c", "./a", "a/spiece.model", "a/config.json", "a/model.ckpt-1")
    assert [name for name in paths if hub_name(name)] == []

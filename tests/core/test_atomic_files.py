"""A file is whole or as it was, and reaches the disk before it takes its name."""

import multiprocessing
import os

import pytest

from ipu_t5.core.atomic_files import atomic_file, atomic_write, output_file, staged_files


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_write_that_fails_halfway_leaves_the_old_file(tmp_path):
    def records():
        yield b"new"
        raise OSError("No space left on device")

    (tmp_path / "file").write_bytes(b"old")
    with pytest.raises(OSError, match="No space"):
        atomic_write(tmp_path / "file", records())
    assert contents(tmp_path) == {"file": b"old"}


@pytest.mark.skipif(os.name != "posix", reason="needs fsync on folders")
def test_a_file_is_flushed_before_it_is_renamed_and_its_folder_after(tmp_path, monkeypatch):
    path, flushed = tmp_path / "file", []
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.append((os.fstat(descriptor).st_ino, path.exists())))
    atomic_write(path, [b"a", b"b"])
    assert flushed == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_files_written_together_have_their_own_temporary_names_that_tensorboard_ignores(tmp_path):
    with atomic_file(tmp_path / "events.out.tfevents.1") as first, atomic_file(tmp_path / "other") as second:
        first.write_bytes(b"1")
        second.write_bytes(b"2")
        assert "tfevents" not in first.name
    assert contents(tmp_path) == {"events.out.tfevents.1": b"1", "other": b"2"}


def test_staged_files_replace_and_remove_only_once_all_are_written(tmp_path):
    before = {"replaced": b"old", "obsolete": b"old", "theirs": b"old"}
    for name, content in before.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(OSError, match="No space"), staged_files(tmp_path, ["obsolete"]) as staging:
        (staging / "replaced").write_bytes(b"new")
        raise OSError("No space left on device")
    assert contents(tmp_path) == before
    with staged_files(tmp_path, ["obsolete", "replaced"]) as staging:
        (staging / "replaced").write_bytes(b"new")
    assert contents(tmp_path) == {"replaced": b"new", "theirs": b"old"}


def test_an_output_keeps_its_link_and_its_permissions(tmp_path):
    (tmp_path / "private").write_bytes(b"old")
    (tmp_path / "private").chmod(0o600)
    (tmp_path / "link").symlink_to("private")
    with output_file(tmp_path / "link") as path:
        path.write_bytes(b"new")
    assert contents(tmp_path) == {"private": b"new", "link": b"new"} and (tmp_path / "link").is_symlink()
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o600


def _die_writing(path):
    with output_file(path) as temporary:
        temporary.write_bytes(b"half")
        os._exit(1)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_writer_clears_what_a_killed_one_left_but_not_a_live_ones_files(tmp_path):
    killed = multiprocessing.get_context("fork").Process(target=_die_writing, args=[tmp_path / "first"])
    killed.start()
    killed.join()
    assert list(tmp_path.rglob("first")) and not (tmp_path / "first").exists()
    with output_file(tmp_path / "file") as slower:
        slower.write_bytes(b"slower")
        with output_file(tmp_path / "file") as faster:
            faster.write_bytes(b"faster")
    assert contents(tmp_path) == {"file": b"slower"}

"""Local files and their names reach the disk in an order that survives a power cut."""

import os
import stat

import pytest

from rasterbatch_workers.core.errors import OutputError
from rasterbatch_workers.storage import local


@pytest.fixture
def flushed(monkeypatch):
    """The inode of each file that is flushed, with the names that it holds if it is a folder."""
    calls = []

    def fsync(descriptor):
        status = os.fstat(descriptor)
        names = (
            sorted(each.name for each in os.scandir(descriptor))
            if stat.S_ISDIR(status.st_mode)
            else None
        )
        calls.append((status.st_ino, names))

    monkeypatch.setattr(os, "fsync", fsync)
    return calls


def test_a_write_flushes_its_new_folder_then_its_bytes_then_its_name(tmp_path, flushed):
    path = tmp_path / "results/a"

    local.write_file(path, b"rows")

    inodes = [each.stat().st_ino for each in (tmp_path, path, path.parent)]
    assert flushed == list(zip(inodes, [["results"], None, ["a"]], strict=True))


def test_a_chip_is_flushed_at_once_only_if_it_replaces_one(tmp_path, flushed):
    local.write_file(tmp_path / "a", b"old", durable=False)
    assert flushed == []

    local.write_file(tmp_path / "a", b"new", durable=False)
    assert flushed == [((tmp_path / "a").stat().st_ino, None)]


@pytest.mark.parametrize(("count", "whole", "each"), [(3, True, 3), (70, True, 0), (70, False, 70)])
def test_chips_are_flushed_before_their_folder(tmp_path, monkeypatch, flushed, count, whole, each):
    monkeypatch.setattr(local, "_sync_file_system", lambda _: whole)
    paths = [tmp_path / f"{number:02}" for number in range(count)]
    for path in paths:
        local.write_file(path, b"chip", durable=False)

    local.sync_files([*map(str, paths), "s3://bucket/chip.tif"])

    assert flushed[:-1] == [(path.stat().st_ino, None) for path in paths[:each]]
    assert flushed[-1] == (tmp_path.stat().st_ino, [path.name for path in paths])


def test_a_chip_that_cannot_be_flushed_is_an_error(tmp_path):
    with pytest.raises(OutputError, match="cannot flush"):
        local.sync_files([str(tmp_path / "gone.tif")])

"""The cache checks what it hands back, and stays within its limit."""

import os
import subprocess
import sys

import numpy as np
import pytest

from npuc.ir import blobs, cache, eviction
from npuc.ir.diagnostics import InputError
from tests.commands import refusal, succeeds

HOLDER = """
import sys
from npuc.ir import blobs
blobs.load(sys.argv[1])
print("holding", flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("NPUC_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def store(root, value, days_ago=0):
    """A blob of a little over 1 kB, which nothing holds any more."""
    with eviction.leasing():
        path = root / "blobs" / f"{blobs.store(np.full(1000, value, np.uint8))}.npy"
    then = path.stat().st_mtime - days_ago * 86400
    os.utime(path, (then, then))
    return path


@pytest.mark.parametrize("place", [0, 12, 22, 45, 62, 127, 128, -1])
def test_a_damaged_blob_is_never_read_and_is_stored_again(root, place, capsys):
    path = store(root, 201)
    contents = bytearray(whole := path.read_bytes())
    contents[place] ^= 1
    path.write_bytes(contents)
    with pytest.raises(InputError, match="is damaged"):
        blobs.load(path.stem)
    assert store(root, 201).read_bytes() == whole
    assert capsys.readouterr().err.count("is damaged, so it is made again") == 1


def test_a_blob_is_hashed_once(root, monkeypatch):
    os.utime(path := store(root, 202))
    blobs.load(path.stem)
    monkeypatch.setattr("hashlib.file_digest", None)
    assert blobs.load(path.stem)[0] == 202


def test_a_large_files_remembered_digest_is_checked_too(root, tmp_path):
    (large := tmp_path / "large").write_bytes(bytes(2 << 20))
    digest = cache.digest_of(large)
    min((root / "digests").iterdir()).write_text(digest[::-1])
    assert cache.digest_of(large) == digest


def test_what_has_gone_unused_the_longest_goes_first(root, monkeypatch):
    paths = [store(root, value, days_ago=9 - value) for value in range(4)]
    with eviction.leasing():
        blobs.load(paths[0].stem)
    monkeypatch.setenv("NPUC_CACHE_LIMIT", "3.5kB")
    newest = store(root, 4)
    assert set((root / "blobs").iterdir()) == {paths[0], paths[3], newest}


def test_what_another_process_holds_stays_until_it_is_killed(root, monkeypatch):
    held, other = store(root, 1, days_ago=9), store(root, 2)
    command = [sys.executable, "-c", HOLDER, held.stem]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        monkeypatch.setenv("NPUC_CACHE_LIMIT", "1")
        with eviction.leasing():
            blobs.store(np.arange(9))
        succeeds("cache", "clear")
        assert (held.exists(), other.exists()) == (True, False)
        holder.kill()
    succeeds("cache", "clear")
    assert not held.exists()


def test_the_users_files_in_the_caches_folder_are_never_removed(root, monkeypatch):
    theirs = [root / "bundles" / "mine" / "model.bin", root / "cpu" / "a.c", root / "reduced" / "b"]
    for path in theirs:
        path.parent.mkdir(parents=True)
        path.write_text("mine")
    monkeypatch.setenv("NPUC_CACHE_LIMIT", "1")
    with eviction.leasing():
        blobs.store(np.arange(9))
    succeeds("cache", "clear")
    assert all(path.exists() for path in theirs)


def test_a_limit_that_is_no_size_is_named(monkeypatch):
    monkeypatch.setenv("NPUC_CACHE_LIMIT", "lots")
    assert "NPUC_CACHE_LIMIT is not a size" in refusal("cache")

"""Replacing a bundle loses nothing of the user's, and never mixes two writers' files."""

import shutil

import pytest

from npuc.ir.diagnostics import InputError
from npuc.targets.bundle.folder import add_files, replacing_folder
from tests.commands import files_of


@pytest.fixture
def output(small_bundle, tmp_path):
    return shutil.copytree(small_bundle, tmp_path / "out")


def replace(output):
    with replacing_folder(output) as folder:
        (folder / "new").write_text("new")


def write(path, text="mine"):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)


def assert_refused(output, cause):
    before = files_of(output.parent)
    with pytest.raises(InputError, match=cause):
        replace(output)
    assert files_of(output.parent) == before


@pytest.mark.parametrize(
    "name",
    ["cpu/my_notes.txt", "model.weights/lora.npy", "graphs/x.json", "runner/app.py", "deploy.sh"],
)
def test_a_file_of_the_users_stops_it(output, name):
    write(output / name)
    assert_refused(output, f"holds {name}, which npuc did not write")


def test_so_does_a_link(output, tmp_path):
    (output / "graphs" / "more").symlink_to(tmp_path / "nowhere")
    assert_refused(output, "holds graphs/more")


@pytest.mark.parametrize(("old", "new"), [('t_version": ', 't_version": 9'), ('"files": {', "")])
def test_so_does_a_manifest_that_cannot_be_read(output, old, new):
    write(output / "adapter.bin")
    write(manifest := output / "manifest.json", manifest.read_text().replace(old, new))
    assert_refused(output, "cannot read")


def test_so_does_a_file_that_comes_during_the_compile(output):
    with pytest.raises(InputError, match="holds notes"), replacing_folder(output):
        write(output / "notes")
    assert (output / "notes").exists()
    assert list(output.parent.iterdir()) == [output]


def test_an_edited_file_is_set_aside(output, capsys):
    write(output / "tokenizer_config.json")
    replace(output)
    kept = {"out/new": b"new", "out.kept-1/tokenizer_config.json": b"mine"}
    assert files_of(output.parent) == kept
    assert "out.kept-1" in capsys.readouterr().err


def test_what_deploy_added_is_ours_until_it_is_edited(output):
    add_files(output, {"deploy.sh": b"first", "runner/old.c": b"old"})
    add_files(output, {"deploy.sh": b"second", "runner/main.c": b"main"})
    assert files_of(output / "runner") == {"main.c": b"main"}
    write(output / "deploy.sh")
    with pytest.raises(InputError, match=r"deploy\.sh is not as npuc wrote it"):
        add_files(output, {"deploy.sh": b"third"})
    replace(output)
    assert files_of(output.parent) == {"out/new": b"new", "out.kept-1/deploy.sh": b"mine"}


def test_two_writers_with_two_caches_publish_whole_bundles(small_bundle, tmp_path, monkeypatch):
    output, whole = tmp_path / "here" / "out", files_of(small_bundle)
    with replacing_folder(output) as first:
        write(first / "first")
        monkeypatch.setenv("NPUC_CACHE", str(tmp_path / "another cache"))
        with replacing_folder(output) as second:
            shutil.copytree(small_bundle, second, dirs_exist_ok=True)
        assert files_of(output) == whole
    assert files_of(output.parent) == {"out/first": b"mine"}


def test_a_kill_between_the_renames_is_undone(output, small_bundle):
    write(output.parent / ".out.0123abcd.partial" / "lock", "")
    output.rename(output.parent / ".out.0123abcd.partial" / "earlier-0")
    with pytest.raises(KeyboardInterrupt), replacing_folder(output):
        raise KeyboardInterrupt
    assert files_of(output) == files_of(small_bundle)
    assert list(output.parent.iterdir()) == [output]

"""Whichever file of a cache or a bundle is damaged, the tokens are right or the error is clear."""

import random

import pytest

from npuc.tools.compiling import staging
from tests.checkpoints import write_checkpoint
from tests.commands import files_of, npuc, succeeds

pytestmark = pytest.mark.extended

SIZES = ("--context", "16", "--chunk", "4", "--no-gate", "--verify-rows", "0")
ON_NPU = (*SIZES, "--soc", "SM8650", "--no-extra-graphs", "--calibration-tokens", "128")
ON_CPU = (*SIZES, "--mode", "cpu")
PROMPT = ("--raw", "--prompt", "a rose", "--max-tokens", "4", "--format", "json")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    return write_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=1, **shape)


def put(path, contents):
    path.unlink(missing_ok=True)  # this process may have the old file mapped
    path.write_bytes(contents)


def each_damaged(folder, seed):
    """Gives each file while it is damaged, and then puts the folder back as it was."""
    chance, files = random.Random(seed), files_of(folder)
    for name, whole in sorted(files.items()):
        if not whole or name.startswith("leases/"):
            continue
        at = chance.randrange(len(whole))
        flipped = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
        zeroed = whole[:at] + bytes(len(whole[at : at + 256])) + whole[at + 256 :]
        put(folder / name, chance.choice([d for d in (flipped, zeroed, whole[:at]) if d != whole]))
        yield folder / name
        for other, _ in files.items() - files_of(folder).items():
            put(folder / other, files[other])


@pytest.mark.parametrize("flags", [ON_NPU, ON_CPU], ids=["npu", "cpu"])
def test_each_file_of_a_bundle(model, tmp_path, flags):
    succeeds("compile", model, *flags, "-o", tmp_path / "bundle")
    words = ("run", tmp_path / "bundle", *PROMPT)
    expected, refused = npuc(*words).json["tokens"], []
    for path in each_damaged(tmp_path / "bundle", seed=0):
        if (result := npuc(*words)).status == 0:
            assert result.json["tokens"] == expected, path
        else:
            assert (result.status, "is damaged" in result.err) == (2, True), result.err
            assert path.name in result.err
            refused.append(path)
    kinds = {".json", ".pack"} if flags is ON_CPU else {".json", ".bin", ".npy"}
    assert {path.suffix for path in refused} >= kinds
    assert len(refused) > (4 if flags is ON_CPU else 10)


@pytest.mark.exhaustive
def test_each_file_of_the_cache_as_a_compile_meets_it(model, tmp_path, monkeypatch):
    monkeypatch.setenv("NPUC_CACHE", str(cache := tmp_path / "cache"))
    # The last stage alone is kept, so that it is the one that every compile resumes from.
    monkeypatch.setattr(staging, "_PARSE_SECONDS_AN_OP", 0)
    succeeds("compile", model, *ON_NPU, "-o", tmp_path / "bundle")
    expected = npuc("run", tmp_path / "bundle", *PROMPT).json["tokens"]
    stages = sorted((cache / "stages").glob("*.json"), key=lambda path: path.stat().st_mtime_ns)
    for path in stages[:-1]:
        path.unlink()
        path.with_suffix(".json.seal").unlink()
    monkeypatch.setattr(staging, "_PARSE_SECONDS_AN_OP", 1e9)
    warned = set()
    for path in each_damaged(cache, seed=1):
        said = succeeds("compile", model, *ON_NPU, "-o", tmp_path / "bundle").err
        assert npuc("run", tmp_path / "bundle", *PROMPT).json["tokens"] == expected, path
        if "is damaged, so it is made again" in said:
            warned.add(path.parent.name)
    assert warned >= {"blobs", "stages", "binaries"}


@pytest.mark.extended
def test_each_file_of_the_cache_as_a_run_meets_it(model, tmp_path, monkeypatch):
    monkeypatch.setenv("NPUC_CACHE", str(cache := tmp_path / "cache"))
    expected = npuc("run", model, *ON_CPU, *PROMPT).json["tokens"]
    for path in each_damaged(cache, seed=2):
        result = npuc("run", model, *ON_CPU, *PROMPT)
        assert result.json["tokens"] == expected, path
        assert path.name != "model.so" or "model.so is damaged" in result.err

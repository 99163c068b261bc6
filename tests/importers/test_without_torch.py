"""What users are told when the extra `torch` is missing, too old or broken."""

import importlib.metadata
import sys

import pytest

import npuc
from tests.checkpoints import write_checkpoint, write_json
from tests.commands import refusal, succeeds


def install(monkeypatch, **versions):
    def version(name):
        if name not in versions:
            raise importlib.metadata.PackageNotFoundError(name)
        return versions[name]

    monkeypatch.setattr(importlib.metadata, "version", version)


@pytest.mark.parametrize("versions", [{}, {"torch": "2.13.0+cpu", "transformers": "4.57.1"}])
def test_what_needs_tracing_says_to_install_the_extra(tmp_path, monkeypatch, versions):
    install(monkeypatch, **versions)
    write_json(tmp_path / "config.json", {"model_type": "olmo2"})
    assert "pip install 'npuc[torch]'" in refusal("import", tmp_path)
    write_json(tmp_path / "config.json", {"model_type": "llama", "auto_map": {"AutoModel": "a.B"}})
    assert "pip install 'npuc[torch]'" in refusal("import", tmp_path, "--trust-remote-code")
    with pytest.raises(npuc.InputError, match=r"npuc\[torch\]"):
        npuc.compile(object(), tmp_path / "bundle", mode="cpu")


def test_a_family_does_without_a_torch_that_is_broken(tmp_path, monkeypatch):
    install(monkeypatch, torch="2.13.0", transformers="5.27.1")
    monkeypatch.setitem(sys.modules, "npuc.importers.traced.loading", None)
    assert "not compared with PyTorch" in succeeds("import", write_checkpoint(tmp_path)).err
    write_json(tmp_path / "config.json", {"model_type": "olmo2"})
    assert "cannot be imported" in refusal("import", tmp_path)


def test_only_a_model_in_memory_takes_a_tokenizer(tmp_path):
    with pytest.raises(npuc.InputError, match="tokenizer= is for a model in memory"):
        npuc.compile(tmp_path, tmp_path / "bundle", tokenizer=tmp_path, mode="cpu")

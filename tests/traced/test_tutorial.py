import pytest

from tests.examples.test_tutorial import follow

pytestmark = pytest.mark.torch


def test_the_tutorial_works_as_written(tmp_path):
    follow("changing-a-model", tmp_path)
    assert len((tmp_path / "sharp_gate.py").read_text().splitlines()) < 30
    fused = (tmp_path / "fused.mlir").read_text()
    assert [op for op in ("llm.swiglu", "llm.sigmoid", "llm.mul") if op in fused] == ["llm.swiglu"]

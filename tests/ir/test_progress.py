"""Progress never starts again within a stage, and tells the time left."""

import pytest

import npuc
from npuc.ir import progress
from npuc.tools.cli.support.display import _Stage


class Shares(progress.Listener):
    def __init__(self):
        self.open, self.by_stage = [], []

    def started(self, title):
        self.open.append([])

    def advanced(self, done, total):
        self.open[-1].append(done / total)

    def finished(self, title, seconds):
        self.by_stage.append((title, self.open.pop()))


def test_an_inner_loop_fills_its_items_share():
    with progress.listening(heard := Shares()), progress.stage("outer"):
        for count in progress.track([1, 3], cost=float):
            with progress.stage("inner"):
                progress.advance(1, 2)
            for _ in progress.track(range(count)):
                pass
    assert sorted(set(dict(heard.by_stage)["outer"])) == pytest.approx([0, 0.25, 0.5, 0.75, 1])
    assert dict(heard.by_stage)["inner"] == [0.5]


@pytest.mark.extended
def test_no_stage_of_a_compile_goes_back(small_model, tmp_path, monkeypatch):
    monkeypatch.setenv("NPUC_CACHE", str(tmp_path / "cache"))
    options = {"soc": "SM8650", "context": 64, "chunk": 16, "calibration_tokens": 256}
    with progress.listening(heard := Shares()):
        npuc.compile(small_model, tmp_path / "b", mode="npu-prefill", quant="auto", **options)
    assert len(dict(heard.by_stage)["gate"]) > 100
    for title, shares in heard.by_stage:
        assert shares == pytest.approx(sorted(shares)), title


def test_the_time_left_counts_down_from_the_pace_so_far():
    stage = _Stage("score")
    stage.advance(0.2, now=100)
    assert stage.time_left(now=101) == ""
    stage.advance(0.4, now=110)
    assert stage.time_left(now=115) == ", about 25 s left"
    stage.advance(0.5, now=280)
    assert stage.time_left(now=280) == ", about 5 minutes left"

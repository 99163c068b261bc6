"""`npuc tune`, against the real backend's estimates."""

import json

import pytest

from npuc.targets.htp.backend import Backend
from npuc.targets.htp.library import find_libraries
from npuc.tools.cli.main import main
from tests.checkpoints import write_checkpoint

pytestmark = pytest.mark.skipif(find_libraries() is None, reason="needs Qualcomm's libraries")
SMALL = ["--context", "256", "--verify-rows", "0", "--layers", "1", "--rounds", "1"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tune")
    return str(write_checkpoint(folder, hidden_size=256, num_attention_heads=2))


def tuned(capsys, model, *flags):
    assert main(["tune", model, *SMALL, "--format", "json", *flags]) == 0
    printed = capsys.readouterr()
    return json.loads(printed.out), printed.err


@pytest.mark.extended
def test_it_beats_the_baseline_and_compile_takes_its_pipeline(model, capsys, tmp_path, monkeypatch):
    flags = ["--soc", "SM8450", "--lowering", "baseline", "--vary", "mask", "--context", "1024"]
    result, warnings = tuned(capsys, model, *flags, "-o", str(tmp_path / "pipeline.txt"))
    assert "SM8450 has no estimator, so it borrows SA8540's" in warnings
    before, after = result["cycles"]["prefill"]
    assert after < 0.9 * before
    assert result["cycles"]["decode"][0] == result["cycles"]["decode"][1]

    with monkeypatch.context() as patch:
        patch.delattr(Backend, "estimate")
        assert tuned(capsys, model, *flags)[0] == result

    pipeline, bundle = (tmp_path / "pipeline.txt").read_text(), tmp_path / "bundle"
    assert main(["compile", model, "-o", str(bundle), f"--pipeline={pipeline}"]) == 0
    graph = json.loads((bundle / "graphs/prompt_ar128_cl1024_1_of_1.json").read_text())["graph"]
    assert "ElementWiseSelect" in {node["type"] for node in graph["nodes"].values()}


@pytest.mark.extended
def test_a_faster_choice_that_costs_accuracy_is_rejected(model, capsys):
    def centred(*flags):
        result, _ = tuned(capsys, model, "--soc", "SA8255", "--vary", "norm", *flags)
        (trial,) = (trial for trial in result["trials"] if trial["value"] == "centred")
        return trial, "norm=centred" in result["pipeline"]

    trial, is_used = centred()
    assert (trial["verdict"], is_used) == ("inaccurate", False)
    assert trial["ratio"] < 1
    trial, is_used = centred("--max-kl", str(2 * trial["kl"]))
    assert (trial["verdict"], is_used) == ("kept", True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--soc"),
        (["--soc", "SA8255", "--vary", "heigth"], "did you mean 'height'"),
        (["--soc", "SA8255", "--layers", "0"], "--layers must be at least 1"),
        (["--soc", "SA8255", "--pipeline", "name-tensors"], "nothing to tune"),
        (["--soc", "SA8255", "-o", "no/such/folder/file"], "cannot write"),
    ],
)
def test_bad_input_is_refused_at_once(model, capsys, flags, message):
    assert main(["tune", model, *flags]) == 2
    assert message in capsys.readouterr().err

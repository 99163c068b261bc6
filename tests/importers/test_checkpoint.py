import json
import shutil
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from npuc.dialects.step.simulate import logits_of
from npuc.importers.checkpoint import open_checkpoint, read_config
from npuc.importers.hf.hub import HubName, hub_name
from npuc.importers.model import import_model
from npuc.importers.stored import read_stored
from npuc.ir.diagnostics import InputError
from tests.checkpoints import FAMILIES, PlainModel, write_checkpoint, write_json
from tests.importers.cases import MODELS, ROWS, TOKENS, recorded_logits

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "model")


def edit_config(folder, *dropped, **changes):
    settings = json.loads((folder / "config.json").read_text()) | changes
    write_json(folder / "config.json", {k: v for k, v in settings.items() if k not in dropped})


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


def refusal(model):
    with pytest.raises(InputError) as caught:
        import_model(model)
    return str(caught.value)


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_transformers(tmp_path, name):
    folder, expected = write_checkpoint(tmp_path, **MODELS[name]), recorded_logits("transformers")
    for logits in (logits_of(import_model(folder), TOKENS), PlainModel(folder).logits(TOKENS)):
        np.testing.assert_allclose(logits[ROWS], expected[name], atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_5_keys_give_the_same_config(tmp_path, family):
    folder = write_checkpoint(tmp_path, family)
    before = read_config(folder)
    scaling = FAMILIES[family].get("rope_scaling", {"rope_type": "default"})
    rope = scaling | {"rope_theta": FAMILIES[family].get("rope_theta", 10000.0)}
    layers = ["full_attention"] * 2
    edit_config(folder, "rope_theta", "rope_scaling", rope_parameters=rope, layer_types=layers)
    assert read_config(folder) == before


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "lama"}, "the nearest is 'llama'"),
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"hidden_act": "gelu"}, 'hidden_act = "gelu"'),
        ({"rope_scaling": {"rope_type": "yarn", "factor": -4}}, "factor = -4"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "'dynamic'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "short_factor is missing"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor is missing"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types"),
        (
            {"num_hidden_layers": 10**9},
            "num_hidden_layers = 1000000000 is past npuc's limit of 1024",
        ),
        ({"vocab_size": 10**12}, "limit of 2097152"),
        ({"hidden_size": "64"}, 'hidden_size = "64" must be a positive whole number'),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_attention_heads": 5}, "doesn't divide"),
        ({"num_key_value_heads": 3}, "can't be shared evenly"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
        ({"num_hidden_layers": 3}, "model.layers.2.input_layernorm.weight is missing"),
        (
            {"intermediate_size": 96},
            "has the shape [128, 64], but the configuration calls for [96, 64]",
        ),
    ],
)
def test_a_bad_setting_is_refused_by_name(folder, changes, named):
    edit_config(folder, **changes)
    assert named in refusal(folder)


@pytest.mark.parametrize(
    ("changes", "window"),
    [
        ({"sliding_window": 16}, None),
        ({"sliding_window": 16, "use_sliding_window": True, "max_window_layers": 2}, None),
        ({"sliding_window": 16, "use_sliding_window": True, "max_window_layers": 1}, 16),
        (
            {"use_sliding_window": True, "layer_types": ["full_attention", "sliding_attention"]},
            4096,
        ),
    ],
)
def test_a_sliding_window_counts_only_where_it_applies(tmp_path, changes, window):
    assert read_config(write_checkpoint(tmp_path, "qwen2", **changes)).sliding_window == window


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "llama3"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "rope_type", "factor", "rope_theta"]), inner)
    ),
    max_leaves=4,
)
KEYS = [*FAMILIES["llama3"], "head_dim", "layer_types", "rope_parameters", "eos_token_id"]


@given(st.dictionaries(st.sampled_from([*KEYS, "sliding_window", "hidden_size"]), JSON_VALUES))
def test_any_settings_open_or_are_refused(tmp_path_factory, changes):
    folder = write_checkpoint(tmp_path_factory.mktemp("any"), num_hidden_layers=1)
    edit_config(folder, **changes)
    try:
        config = open_checkpoint(folder).config
    except InputError:
        return
    assert np.isfinite(config.rope_frequencies).all()


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('{\n  "model_type": "llama",\n}', "config.json:3:1"),
        ("[" * 100_000, "nested too deeply"),
        ("[]", "must hold a JSON object"),
        (" " * (17 << 20), "limit of 16 MiB"),
    ],
    ids=["comma", "deep", "list", "huge"],
)
def test_a_damaged_config_is_refused(folder, text, named):
    (folder / "config.json").write_text(text)
    assert named in refusal(folder)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda t: t.pop(UP), f"the tensor {UP} is missing"),
        (lambda t: t.update({UP.replace("up_", "upp_"): t.pop(UP)}), "nearest name"),
        (lambda t: t.update({UP: t[UP].T.copy()}), f"{UP} has the shape [64, 128]"),
        (lambda t: t.update({UP: t[UP].astype(np.int8)}), "has the type I8"),
        (lambda t: t.update({UP.replace("weight", "bias"): t[UP][0]}), "no place for the tensor"),
        (lambda t: t[UP][5, 7:].fill(np.nan), f"{UP} holds NaN, first at [5, 7]"),
        (lambda t: t["model.norm.weight"][3:].fill(np.inf), "holds infinity, first at [3]"),
        (lambda t: t.update({"lm_head.weight": 2 * t["model.embed_tokens.weight"]}), "differs"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(folder, edit, named):
    edit_tensors(folder, edit)
    assert named in refusal(folder)


@pytest.mark.parametrize(
    "edit",
    [
        lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].copy()}),
        lambda t: t.update({"lm_head.weight": t.pop("model.embed_tokens.weight")}),
        lambda t: t.update({"model.layers.0.self_attn.rotary_emb.inv_freq": t[UP][0]}),
        lambda t: t.update({name.removeprefix("model."): t.pop(name) for name in [*t]}),
    ],
    ids=["both tied tensors", "only the head", "stored frequencies", "no prefix"],
)
def test_harmless_variations_give_the_same_logits(folder, edit):
    edit_tensors(folder, edit)
    edit_config(folder, architectures=["LlamaModel"])
    expected = recorded_logits("transformers")["llama"]
    np.testing.assert_allclose(logits_of(import_model(folder), TOKENS)[ROWS], expected, atol=1e-4)


@pytest.mark.parametrize(
    "reader", [{"auto_map": {"AutoModel": "own.Model"}}, {"transformers_version": "9.0.0.dev0"}]
)
def test_an_unknown_setting_is_refused_where_something_may_read_it(folder, reader):
    usual = read_config(folder)
    edit_config(folder, scale_depth=1.4)
    assert read_config(folder) == usual
    edit_config(folder, **reader)
    assert "scale_depth = 1.4 is not implemented" in refusal(folder)
    edit_config(folder, "scale_depth", attention_dropout=0.1, torch_dtype="float32", new=None)
    assert read_config(folder) == usual
    edit_config(folder, rope_scaling={"type": "linear", "factor": 2, "alpha": 8})
    assert "alpha = 8 is not implemented" in refusal(folder)


def test_unused_layers_get_a_warning(folder, capsys):
    edit_config(folder, num_hidden_layers=1)
    assert open_checkpoint(folder).config.layers == 1
    assert "more layers than the 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda data: data[:-10], "truncated or damaged"),
        (lambda data: data[:100], "truncated or damaged"),
        (lambda data: b"", "truncated or damaged"),
        (lambda data: b"\xff" * 8 + data[8:], "truncated or damaged"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_weights_file_is_refused(folder, damage, named):
    file = folder / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    assert named in refusal(folder)
    assert str(file) in refusal(folder)


def test_a_tokenizer_that_does_not_fit_is_noticed(tmp_path, capsys):
    folder = write_checkpoint(tmp_path, vocab_size=256)
    import_model(folder)
    assert "the tokenizer has 259 tokens, but the model only 256" in capsys.readouterr().err
    (folder / "tokenizer.json").write_text('{"model": {"ty')
    assert "tokenizer.json is damaged" in refusal(folder)


def test_missing_files_are_named(tmp_path):
    folder = write_checkpoint(tmp_path / "model", shards=2)
    assert f"did you mean '{folder}'" in refusal(tmp_path / "modle")
    assert f"did you mean {folder}?" in refusal(tmp_path)
    (folder / "model-00002-of-00002.safetensors").unlink()
    assert "model-00002-of-00002.safetensors: No such file" in refusal(folder)
    write_json(folder / "model.safetensors.index.json", {"weight_map": {UP: "../other"}})
    assert "the checkpoint's own folder" in refusal(folder)
    (folder / "model.safetensors.index.json").unlink()
    assert "not their index" in refusal(folder)
    assert read_config(folder).layers == 2


def test_nothing_in_a_checkpoint_is_run(folder):
    (folder / "modeling.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_config(folder, auto_map={"AutoModelForCausalLM": "modeling.Model"})
    import_model(folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "won't open pytorch_model.bin" in refusal(folder)
    assert not (folder / "ran").exists()


def test_a_cached_hub_name_opens_offline(folder, tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--acme--tiny"
    snapshot = shutil.copytree(folder, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name in ("acme/tiny", "https://huggingface.co/acme/tiny", f"acme/tiny@{'a' * 40}"):
        assert open_checkpoint(name).path == snapshot
    for within in ("tree/main", "blob/main/config.json", "blob/main/README.md", "?library=x"):
        assert open_checkpoint(f"https://huggingface.co/acme/tiny/{within}").path == snapshot
    inner = shutil.copytree(folder, snapshot / "v1.5")
    assert open_checkpoint("https://huggingface.co/acme/tiny/tree/main/v1.5").path == inner
    assert "did you mean 'acme/tiny'" in refusal("acme/tinny")


@pytest.mark.parametrize(
    ("given", "revision", "within"),
    [
        ("https://huggingface.co/o/n/blob/main/x.gguf", "main", "x.gguf"),
        ("https://huggingface.co/o/n/resolve/v2/q/x%2By.gguf?download=true", "v2", "q/x+y.gguf"),
        ("https://huggingface.co/o/n/tree/refs%2Fpr%2F3/", "refs/pr/3", ""),
        ("https://huggingface.co/o/n?show_file_info=x.gguf#usage", "main", "x.gguf"),
        ("huggingface.co/o/n/commit/0a1b", "0a1b", ""),
        ("hf://o/n@main/x.gguf", "main", "x.gguf"),
        ("hf://o/n/x.gguf@v2", "v2", "x.gguf"),
        ("o/n@v2/x.gguf", "v2", "x.gguf"),
        ("o/n/x.gguf@team/v2", "team/v2", "x.gguf"),
        ("o/n@team/v2", "team/v2", ""),
    ],
)
def test_a_hub_name_is_read_in_each_form(given, revision, within):
    assert hub_name(given) == HubName("o/n", revision, within)


@pytest.mark.parametrize(
    "url", ["huggingface.co/datasets/o/n", "hf.co/o/n/blob/main/%2E%2E/x.gguf", "example.com/o/n"]
)
def test_another_address_is_refused(url):
    with pytest.raises(InputError, match="is not the address of a model"):
        hub_name(f"https://{url}")


def test_reading_rows_takes_memory_for_those_rows_alone(tmp_path):
    values = np.arange(1 << 22, dtype=np.float32).reshape(4096, 1024)
    save_file({"big": values}, tmp_path / "big.safetensors")
    tracemalloc.start()
    rows = read_stored(tmp_path / "big.safetensors", "big", 100, 116)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_array_equal(rows, values[100:116])
    assert peak < values.nbytes / 16

"""Embedders and rerankers, beside sentence-transformers."""

import json

import numpy as np
import pytest

from npuc.dialects.llm.model import ModelInfo
from npuc.dialects.model import ports
from npuc.dialects.step.simulate import Simulation
from npuc.importers.checkpoint import open_checkpoint, read_config
from npuc.importers.hf.folder import has_config, has_weights
from npuc.importers.model import import_model
from npuc.importers.tokenizers.frames import cut_to
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir import remarks
from npuc.ir.diagnostics import InputError
from npuc.ir.text import parse_module, print_module
from tests.checkpoints import write_json
from tests.encoders import write_embedder, write_reranker
from tests.importers import encoder_cases
from tests.importers.cases import RECORDED
from tests.importers.encoder_cases import CASES, QUERY, TEXTS, write_encoder_case


def rows_of(folder):
    """Through the printed IR, which must hold all that a result depends on."""
    module = parse_module(print_module(import_model(folder)))
    tokenizer, model = Tokenizer.from_blob(ModelInfo.of(module).tokenizer), Simulation(module)
    (entry,), rows = model.entries, []
    for text in TEXTS:
        parts = [QUERY, text] if entry.port(ports.Score) else [text]
        frame = tokenizer.frame(len(parts))
        encoded = [tokenizer.encode(part, add_special_tokens=False) for part in parts]
        sample = frame.filled(cut_to(entry.tokens.longest - frame.size, encoded))
        rows.append(model.read(entry.name, ports.Text(*sample)))
    return entry.outputs[0].finished(np.stack(rows))


def edit(file, **changes):
    write_json(file, (json.loads(file.read_text()) if file.exists() else {}) | changes)


@pytest.mark.parametrize("name", CASES)
def test_it_gives_what_sentence_transformers_gave(tmp_path, name):
    expected = np.load(RECORDED / "sentence_transformers.npz")[name]
    np.testing.assert_allclose(rows_of(write_encoder_case(tmp_path, name)), expected, atol=2e-5)


@pytest.mark.oracle
@pytest.mark.parametrize("name", CASES)
def test_as_sentence_transformers_saves_it(tmp_path, name):
    pytest.importorskip("sentence_transformers")
    ours, theirs = write_encoder_case(tmp_path / "ours", name), tmp_path / "theirs"
    encoder_cases.load_in_sentence_transformers(ours, name).save(str(theirs))
    expected = encoder_cases.sentence_transformers_rows(theirs, name)
    np.testing.assert_allclose(rows_of(theirs), expected, atol=2e-5)


def test_the_files_of_earlier_versions_are_read(tmp_path):
    folder = write_embedder(tmp_path, prompts={"query": "Q: "})
    switches = {"pooling_mode_cls_token": True, "pooling_mode_mean_sqrt_len_tokens": False}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": 64, **switches})
    edit(folder / "sentence_bert_config.json", max_seq_length=20, do_lower_case=True)
    edit(folder / "config_sentence_transformers.json", default_prompt_name="query")
    checkpoint = open_checkpoint(folder)
    assert checkpoint.config.pooled.pooling == "first"
    expected = ports.Tokens(size=288, longest=20, prompts={"query": "Q: "}, default_prompt="query")
    assert checkpoint.config.entry.tokens == expected
    assert checkpoint.tokenizer.encode("Tide") == checkpoint.tokenizer.encode("tide")


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("config.json", {"sbert_ce_default_activation_function": "torch.nn.Identity"}),
        ("config.json", {"sentence_transformers": {"activation_fn": "torch.nn.Identity"}}),
        ("config_sentence_transformers.json", {"activation_fn": "torch.nn.Identity"}),
    ],
)
def test_a_reranker_may_ask_for_raw_scores(tmp_path, file, changes):
    assert read_config(write_reranker(tmp_path)).entry.outputs[0].activation == "sigmoid"
    edit(tmp_path / file, **changes)
    assert read_config(tmp_path).entry.outputs[0].activation == "none"


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"hidden_act": "relu"}, "hidden_act"),
        ("config.json", {"architectures": ["BertForQuestionAnswering"]}, "QuestionAnswering"),
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "weightedmean"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "mean"]}, "cls and mean"),
        ("1_Pooling/config.json", {"pooling_mode_weightedmean_tokens": True}, "weightedmean"),
        ("1_Pooling/config.json", {"include_prompt": False}, "include_prompt"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual"),
        ("2_Dense/config.json", {"activation_function": "mine.Tanh"}, "activation_function"),
        ("2_Dense/config.json", {"out_features": 9}, "2_Dense.linear.weight"),
        ("sentence_bert_config.json", {"query_length": 32}, "query_length"),
        ("config_sentence_transformers.json", {"truncate_dim": 8}, "truncate_dim"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "default_prompt_name"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, file, changes, named):
    edit(write_embedder(tmp_path, dense=8) / file, **changes)
    with pytest.raises(InputError, match=named):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("index", "changes", "named"),
    [
        (1, {"type": "mine.Pooling"}, "mine.Pooling"),
        (1, {"path": "../1_Pooling"}, "the model's own"),
        (2, {"type": "sentence_transformers.models.LayerNorm"}, "LayerNorm"),
        (2, {"type": "sentence_transformers.models.Normalize"}, "Normalize, Normalize"),
    ],
)
def test_so_is_another_list_of_modules(tmp_path, index, changes, named):
    modules = json.loads((write_embedder(tmp_path, dense=8) / "modules.json").read_text())
    modules[index] |= changes
    write_json(tmp_path / "modules.json", modules)
    with pytest.raises(InputError, match=named):
        open_checkpoint(tmp_path)


def test_a_download_without_the_modules_is_not_whole(tmp_path):
    assert has_weights(write_embedder(tmp_path, dense=8))
    (tmp_path / "2_Dense/model.safetensors").unlink()
    assert has_config(tmp_path)
    assert not has_weights(tmp_path)
    (tmp_path / "modules.json").unlink()
    assert not has_config(tmp_path)
    with remarks.receiving((said := []).append):
        assert read_config(tmp_path).pooled.pooling == "mean"
    assert "has no modules.json" in said[0].message

"""LoRA adapters, as folders of their own and through `--lora`."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from npuc.dialects.step.simulate import logits_of
from npuc.importers.checkpoint import open_checkpoint, read_config
from npuc.importers.model import import_model, open_model
from tests.checkpoints import write_checkpoint, write_json
from tests.commands import refusal, succeeds
from tests.importers.cases import TOKENS
from tests.importers.families import write_case
from tests.importers.gguf_files import write_gguf

QUERY, DOWN = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.down_proj"
ON_CPU = ("--mode", "cpu", "--quant", "f32", "--context", "64", "--chunk", "16")


def write_adapter(folder, base, edit=None, **settings):
    """Gives the base's tensors with the adapter merged into them."""
    folder.mkdir()
    merged, factors, random = load_file(base / "model.safetensors"), {}, np.random.RandomState(0)
    for module, rank, alpha in ((QUERY, 4, 6), (DOWN, 2, 1)):
        outputs, inputs = merged[f"{module}.weight"].shape
        shapes = {"A": (rank, inputs), "B": (outputs, rank)}
        own = {x: random.normal(0, 0.2, shape).astype(np.float32) for x, shape in shapes.items()}
        factors |= {f"base_model.model.{module}.lora_{x}.weight": own[x] for x in own}
        merged[f"{module}.weight"] += alpha / rank * own["B"] @ own["A"]
    if edit:
        edit(factors)
    save_file(factors, folder / "adapter_model.safetensors")
    usual = {"peft_type": "LORA", "r": 4, "lora_alpha": 6, "alpha_pattern": {"down_proj": 1}}
    usual |= {"base_model_name_or_path": str(base)}
    write_json(folder / "adapter_config.json", usual | settings)
    return merged


def test_a_folder_and_the_flag_give_the_merged_weights(tmp_path, small_model):
    merged = write_adapter(adapter := tmp_path / "adapter", small_model)
    in_gguf = write_gguf(tmp_path / "base.gguf", small_model)
    for model, lora in ((adapter, []), (small_model, [adapter]), (in_gguf, [adapter])):
        checkpoint = open_model(model, lora)
        for name, expected in merged.items():
            np.testing.assert_allclose(checkpoint.weights[name].read(), expected, atol=1e-6)
        assert checkpoint.config.tied
    assert read_config(adapter) == read_config(small_model)


@pytest.mark.extended
def test_a_bundle_has_the_adapter_and_is_scored_against_it(tmp_path, small_model):
    merged = write_adapter(adapter := tmp_path / "adapter", small_model)
    save_file(merged, write_checkpoint(tmp_path / "merged") / "model.safetensors")
    for bundle, model in {"flag": (small_model, "--lora", adapter), "folder": (adapter,)}.items():
        summary = succeeds("compile", *model, *ON_CPU, "-o", tmp_path / bundle).out
        assert "adapter, merged into the weights" in summary
    (text := tmp_path / "text.txt").write_text("A line to score. " * 8)

    def kl(bundle, *flags):
        return succeeds("eval", tmp_path / bundle, "--text", text, *flags, "--format", "json").json[
            "kl"
        ]

    against_merged = kl("flag", "--reference", tmp_path / "merged")
    assert max(kl("flag"), kl("folder"), against_merged) < 1e-5
    assert kl("flag", "--reference", small_model) > 0.01


def test_new_tokens_and_a_new_template_come_along(tmp_path, small_model):
    table = {"base_model.model.model.embed_tokens.weight": np.ones((300, 64), np.float32)}
    write_adapter(adapter := tmp_path / "adapter", small_model, lambda t: t.update(table))
    (adapter / "tokenizer.json").write_bytes((small_model / "tokenizer.json").read_bytes())
    (adapter / "chat_template.jinja").write_text("mine")
    assert logits_of(import_model(adapter), [299]).shape == (1, 300)
    assert open_checkpoint(adapter).tokenizer.chat_template == "mine"


def _renaming(old, new):
    return lambda t: t.update({name.replace(old, new): t.pop(name) for name in list(t)})


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"peft_type": "IA3"}, '"IA3" is not LoRA'),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed the base's weights too"),
        ({"init_lora_weights": "loftq"}, '"loftq" may have changed the base'),
        ({"use_next_years_method": True}, "use_next_years_method = true is not implemented"),
        ({"alpha_pattern": {"(.*)*x": 1}}, "too intricate"),
        ({"alpha_pattern": {"[": 1}}, "is not a pattern"),
        ({"lora_alpha": "6"}, "lora_alpha"),
        ({"base_model_name_or_path": None}, "BASE --lora"),
        ({"base_model_name_or_path": "/no/such/base"}, "names /no/such/base as its base"),
        ({"edit": _renaming("layers.1", "layers.7")}, "no place for the tensor"),
        ({"edit": _renaming("q_proj", "k_proj")}, "but the model calls for [32, 4]"),
        ({"edit": lambda t: t.popitem()}, "no place for the tensor"),
        ({"edit": lambda t: t.clear()}, "changes nothing"),
        ({"edit": lambda t: next(iter(t.values())).fill(np.nan)}, "holds NaN"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(tmp_path, small_model, changes, named):
    write_adapter(tmp_path / "adapter", small_model, **changes)
    assert named in refusal("import", tmp_path / "adapter")


def test_settings_that_are_off_or_only_for_training_pass(tmp_path, small_model):
    harmless = {"use_next_years_method": False, "its_config": None, "loftq_config": {}}
    harmless |= {"lora_dropout": 0.1, "qalora_group_size": 16, "init_lora_weights": "gaussian"}
    bare = _renaming("model.model.", "model.")
    merged = write_adapter(tmp_path / "adapter", small_model, bare, **harmless)
    weight = open_checkpoint(tmp_path / "adapter").weights[f"{QUERY}.weight"]
    np.testing.assert_allclose(weight.read(), merged[f"{QUERY}.weight"], atol=1e-6)


def test_whole_weights_beside_an_adapter_are_ambiguous_until_one_is_named(tmp_path, small_model):
    merged = write_adapter(both := tmp_path / "both", small_model)[name := f"{QUERY}.weight"]
    whole = write_checkpoint(both) / "model.safetensors"
    write_adapter(tmp_path / "other", both)
    for model in (both, both / "config.json", tmp_path / "other"):
        assert f"name {whole} for the weights alone" in refusal("import", model)
    alone = open_model(whole)
    assert (alone.path, alone.merged) == (whole, ())
    np.testing.assert_array_equal(alone.weights[name].read(), load_file(whole)[name])
    for named in (open_model(whole, [both]), open_model(both / "adapter_config.json")):
        assert named.merged == ("both",)
        np.testing.assert_allclose(named.weights[name].read(), merged, atol=1e-6)


def test_the_flag_needs_an_adapter_in_safetensors(tmp_path, small_model):
    assert "has no adapter_config.json" in refusal("import", small_model, "--lora", small_model)
    write_adapter(adapter := tmp_path / "adapter", small_model)
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    assert "a pickle can run code" in refusal("import", small_model, "--lora", adapter)


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("family", "options"),
    [
        (
            "phi3",
            {"use_rslora": True, "rank_pattern": {"o_proj": 2}, "alpha_pattern": {"o_proj": 3}},
        ),
        ("granite", {"use_dora": True, "modules_to_save": ["norm", "lm_head"]}),
        ("gemma3", {"target_modules": ["embed_tokens", "v_proj"]}),
        ("gemma4", {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}),
        ("mistral-window", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen2-yarn-window", {"target_modules": ["q_proj"], "lora_bias": True, "bias": "all"}),
        ("qwen2-yarn-window", {"target_modules": ["embed_tokens"], "use_dora": True}),
        *(("granite", {"init_lora_weights": how}) for how in ("orthogonal", "mica", "nora")),
    ],
)
def test_what_peft_saves_gives_pefts_logits(tmp_path, family, options):
    peft = pytest.importorskip("peft")
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(write_case(tmp_path / "base", family))
    usual = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"}
    model = peft.get_peft_model(base, peft.LoraConfig(**usual | options)).eval()
    with torch.no_grad():
        for trained in (each for each in model.parameters() if each.requires_grad):
            trained += 0.05 * torch.randn_like(trained)
        expected = model(torch.tensor([TOKENS])).logits[0].numpy()
    model.save_pretrained(tmp_path / "adapter")
    logits = logits_of(import_model(tmp_path / "adapter"), TOKENS)
    np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0)

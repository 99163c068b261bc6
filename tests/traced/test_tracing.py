"""Traced models against transformers itself: what compiles, and what is refused and how."""

import json
import shutil
from collections import Counter

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from torch.nn import functional

import npuc
from benchmarks.traced import causal_types
from benchmarks.traced.small_models import small_model
from npuc.dialects import llm
from npuc.dialects.step.simulate import logits_of
from npuc.importers.checkpoint import open_checkpoint
from npuc.importers.decoder import DecoderConfig
from npuc.importers.model import import_model
from npuc.importers.traced.check import check_family
from npuc.ir.pass_manager import run_pipeline
from npuc.ir.text import weights_in
from npuc.passes.pipelines import RAISING
from tests.checkpoints import write_checkpoint, write_json
from tests.commands import SMALL, refusal, succeeds
from tests.encoders import write_embedder, write_reranker
from tests.importers.families import CASES, write_case

pytestmark = pytest.mark.torch
TOKENS = np.random.RandomState(2).randint(8, 256, 40).tolist()
CPU = {"mode": "cpu", "quant": "f32", "context": 64, "chunk": 16}


def logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def saved(model, folder, tokenizer):
    model.save_pretrained(folder)
    for file in tokenizer.glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder


def changed(forward, where="mlp", **settings):
    """A Llama whose layers have another forward in that module. It is also given the usual one."""
    model = small_model("llama", **settings)
    for layer in model.model.layers:
        module = getattr(layer, where)
        module.forward = lambda x, usual=module.forward: forward(x, usual)
    return model


@pytest.fixture
def tokenizer(tmp_path):
    return write_checkpoint(tmp_path / "tokenizer", num_hidden_layers=1)


@pytest.mark.parametrize(
    "model_type", ["gpt_neox", "olmo2", "gptj", "opt", "lfm2", "youtu", "roberta", "qwen2_moe"]
)
def test_a_type_matches_transformers_and_passes_the_gate(model_type):
    result = causal_types.result_of(model_type, "compile")
    assert result["difference"] < 1e-4, result
    assert result.keys() >= {"SM8650", "CPU"}, result


@pytest.mark.parametrize("case", ["llama", "qwen3", "phi3", "smollm3", "olmoe"])
def test_raising_gives_the_ops_of_the_family(tmp_path, case):
    def kinds(module):
        run_pipeline(module, ",".join(RAISING))
        return Counter(op.name for op in module.walk())

    model = small_model(case, **({"clip_qkv": None} if case == "olmoe" else {}))
    model.save_pretrained(tmp_path)
    assert kinds(import_model(model)) == kinds(open_checkpoint(tmp_path).to_module(case))


def test_a_checkpoint_with_no_family_compiles_and_runs(tmp_path, tokenizer):
    model, bundle = small_model("gemma2"), tmp_path / "bundle"
    folder = saved(model, tmp_path / "model", tokenizer)
    read = [part for weight in weights_in(import_model(folder)) for part in weight.walk()]
    assert {x.arguments[1] for x in read if x.function == "stored"} == {
        *dict(model.named_parameters())
    }
    # With Qualcomm's emulator, since no family has capped scores.
    succeeds("compile", folder, *SMALL[:-2], "-o", bundle)
    assert npuc.evaluate(bundle, "The quick brown fox. " * 8, window=64).kl < 0.01
    succeeds("explain", folder, "--soc", "SM8650", "--offline")
    plan = succeeds("compile", folder, *SMALL, "--dry-run", "--format", "json").out
    assert str(model.num_parameters()) in plan


def test_a_model_in_memory_compiles_and_is_left_as_it_was(tmp_path, tokenizer):
    model = changed(lambda x, usual: functional.leaky_relu(usual(x), 0.3).clamp(max=0.4))
    model = model.to(torch.bfloat16).train()
    before = dict(model.named_parameters())
    bundle = npuc.compile(model, tmp_path / "bundle", tokenizer=tokenizer, **CPU)
    assert all(x is before[name] for name, x in model.named_parameters())
    assert model.training
    assert model.config._attn_implementation == "sdpa"
    text = "The quick brown fox jumps over the dog. " * 4
    assert npuc.evaluate(bundle.path, text, window=64).kl < 1e-4
    prompt = [*b"abc"]
    wanted = logits(model.float().eval(), prompt)[-1].argmax()
    reply = npuc.load(bundle.path).generate("abc", raw=True, max_tokens=1, temperature=0)
    assert list(reply.tokens) == [wanted]


def test_a_parameter_may_be_cut_into_pieces():
    def forward(x, usual):
        low, high = usual.__self__.weight.chunk(2)
        return usual(x) * torch.cat([high, low])

    model = changed(forward, "input_layernorm", num_hidden_layers=1)
    np.testing.assert_allclose(logits_of(import_model(model), TOKENS), logits(model), atol=1e-4)


def test_every_op_that_cannot_be_translated_is_named_in_one_run():
    def forward(x, usual):
        y = usual(x).cumsum(1)
        y = y + y.mean(1, keepdim=True)
        return torch.erf(y) + x.flip(1)

    with pytest.raises(npuc.InputError) as refused:
        import_model(changed(forward))
    said = {each.message: each for each in refused.value.diagnostics}
    assert set(said) == {
        "cannot translate cumsum: npuc has no such op",
        "cannot translate mean: it mixes tokens",
        "cannot translate erf: npuc has no such op",
        "cannot translate flip: it moves values between tokens",
    }
    first = said["cannot translate cumsum: npuc has no such op"]
    assert first.place.startswith(f"model.layers.0.mlp (and 1 more), at {__file__}:")
    assert first.excerpt.text == "y = usual(x).cumsum(1)"


@pytest.mark.parametrize(
    ("forward", "said"),
    [
        (lambda x, usual: usual(x) if x.max() > 0 else x, "branches on the values"),
        (lambda x, usual: usual(x) / x.shape[1], "depends on the text's length"),
        (lambda x, usual: usual(x) if x.shape[1] > 4 else x, "under 5 tokens"),
    ],
)
def test_code_that_one_trace_cannot_stand_for_is_refused(forward, said):
    with pytest.raises(npuc.InputError, match=said):
        import_model(changed(forward, num_hidden_layers=1))


def test_what_the_trace_cannot_see_is_caught_where_it_departs():
    model = small_model("llama")
    usual = model.model.layers[1].mlp.up_proj.forward
    factor = lambda: 1.0 if torch.compiler.is_exporting() else 1.1  # noqa: E731
    model.model.layers[1].mlp.up_proj.forward = lambda x: usual(x) * factor()
    with pytest.raises(npuc.RefusalError) as refused:
        import_model(model)
    assert refused.value.diagnostics[0].place == "model.layers.1.mlp.up_proj"


def test_a_window_is_read_from_the_mask_and_checked_past_its_end(monkeypatch):
    model = small_model("starcoder2", sliding_window=100)
    attentions = [op for op in import_model(model).walk() if isinstance(op, llm.AttentionOp)]
    assert [op.option("window") for op in attentions] == [100, 100]
    monkeypatch.setattr(llm.AttentionOp, "visible", lambda _, rows, keys: np.tri(rows, dtype=bool))
    with pytest.raises(npuc.RefusalError, match="of 116"):
        import_model(model)


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}


@pytest.mark.parametrize(
    "model",
    [
        lambda: changed(lambda x, usual: usual(x) if x.shape[1] <= 32 else x),
        lambda: small_model("phi3", rope_parameters=LONG_ROPE, original_max_position_embeddings=32),
        lambda: small_model(
            "llama",
            rope_parameters={"rope_type": "dynamic", "factor": 2.0},
            max_position_embeddings=32,
        ),
    ],
)
def test_a_context_past_where_the_model_changes_is_refused(tmp_path, model):
    with pytest.raises(npuc.InputError, match="use --context 32 or less"):
        npuc.compile(model(), tmp_path / "bundle", **CPU)


OWN_CODE = """
import pathlib, torch, transformers
pathlib.Path({ran!r}).touch()

class OwnConfig(transformers.PreTrainedConfig):
    model_type = "own"

class Own(transformers.PreTrainedModel, transformers.GenerationMixin):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.table, self.qkv = torch.nn.Embedding(288, 32), torch.nn.Linear(32, 96)
        self.head = torch.nn.Linear(32, 288)
        self.register_buffer("gain", torch.ones(32))
        self.post_init()

    def forward(self, input_ids):
        x = self.table(input_ids) * self.gain
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        y = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return {{"logits": self.head(x + y.transpose(1, 2).flatten(2))}}
"""


def test_a_checkpoints_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    from safetensors.torch import save_file

    folder, ran, scope = tmp_path / "model", tmp_path / "ran", {"__name__": __name__}
    folder.mkdir()
    monkeypatch.setattr(
        transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "code")
    )
    (folder / "own.py").write_text(code := OWN_CODE.format(ran=str(ran)))
    exec(code, scope)
    ran.unlink()
    model = scope["Own"](scope["OwnConfig"]())
    for tensor in model.state_dict().values():
        tensor.normal_(std=0.4)
    save_file(model.state_dict(), folder / "model.safetensors")
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    write_json(folder / "config.json", {"model_type": "own", "auto_map": classes})
    assert "--trust-remote-code" in refusal("import", folder)
    assert "--trust-remote-code" in refusal("compile", folder, *SMALL, "-o", tmp_path / "bundle")
    assert not ran.exists()
    succeeds("import", folder, "--trust-remote-code", "-o", tmp_path / "own.mlir")
    wanted = model(torch.tensor([TOKENS]))["logits"][0].detach()
    np.testing.assert_allclose(
        logits_of(import_model(tmp_path / "own.mlir"), TOKENS), wanted, atol=1e-4
    )
    npuc.compile(folder, tmp_path / "bundle", trust_remote_code=True, **CPU)
    assert "--trust-remote-code" in refusal("import", folder), "trust is not remembered"


def test_a_damaged_checkpoint_is_refused(tmp_path):
    small_model("olmo2", num_hidden_layers=1).save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())
    for change, said in [
        ({"num_hidden_layers": 2}, "the tensor model.layers.1."),
        ({"intermediate_size": 80}, "has the shape [96, 64]"),
        ({"model_type": "olmo22"}, "the nearest is 'olmo2'"),
        ({"hidden_size": "wide"}, "cannot build"),
        ({"num_hidden_layers": 10**6}, "num_hidden_layers"),
    ]:
        write_json(tmp_path / "config.json", settings | change)
        assert said in refusal("import", tmp_path)


@pytest.mark.parametrize(
    ("model_type", "said"),
    [("gpt_oss", "its experts have biases"), ("deepseek_v3", "cannot translate scatter")],
)
def test_experts_with_biases_and_routers_with_groups_are_refused(model_type, said):
    with pytest.raises(npuc.InputError, match=said):
        import_model(small_model(model_type))


def test_an_expert_that_a_checkpoint_lacks_is_named(tmp_path):
    small_model("qwen2_moe").save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors[lost := "model.layers.1.mlp.experts.2.up_proj.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    assert f"the tensor {lost} is missing" in refusal("import", tmp_path)


def test_an_adapter_is_merged_into_a_traced_model(tmp_path):
    (model := small_model("gpt_neox")).save_pretrained(tmp_path / "base")
    settings = peft.LoraConfig(target_modules=["query_key_value"], init_lora_weights=False)
    (adapted := peft.get_peft_model(model, settings)).save_pretrained(tmp_path / "adapter")
    module = import_model(tmp_path / "base", [tmp_path / "adapter"])
    np.testing.assert_allclose(logits_of(module, TOKENS), logits(adapted), atol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_each_family_agrees_with_transformers(tmp_path, case):
    assert check_family(open_checkpoint(write_case(tmp_path, case))) < 1e-3


@pytest.mark.parametrize("write", [write_embedder, write_reranker])
@pytest.mark.parametrize("family", ["bert", "roberta", "qwen3"])
def test_each_family_that_pools_agrees_with_transformers(tmp_path, write, family):
    assert check_family(open_checkpoint(write(tmp_path / "model", family))) < 1e-4


def test_a_family_that_misreads_a_checkpoint_is_refused(tmp_path, monkeypatch):
    def norm(self, net, path, x):
        return net.rms_norm(path, x, 0.3 if "1.post" in path else self.norm_epsilon)

    monkeypatch.setattr(DecoderConfig, "norm", norm)
    folder = write_checkpoint(tmp_path / "model", num_hidden_layers=3)
    said = refusal("compile", folder, *SMALL, "-o", tmp_path / "bundle", status=1)
    assert "--> model.layers.1.post_attention_layernorm" in said


def encoder(kind, model_type, **settings):
    sizes = {"vocab_size": 288, "num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 64}
    config = transformers.AutoConfig.for_model(
        model_type, initializer_range=0.1, **sizes | settings
    )
    torch.manual_seed(0)
    return kind.from_config(config).eval()


def test_an_embedder_with_no_family_is_traced(tmp_path):
    model = encoder(transformers.AutoModel, "distilbert", hidden_dim=96)
    folder = write_embedder(tmp_path / "model")
    model.save_pretrained(folder)
    bundle = npuc.compile(folder, tmp_path / "bundle", mode="cpu", quant="f32")
    tokens = open_checkpoint(folder).tokenizer.encode("A short text")
    wanted = functional.normalize(model(torch.tensor([tokens]))[0].mean(1)).detach()
    np.testing.assert_allclose(npuc.load(bundle.path).embed(["A short text"]), wanted, atol=1e-3)


def test_a_reranker_with_no_family_is_traced(tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    model = encoder(kind, "electra", intermediate_size=96, num_labels=1)
    folder = write_reranker(tmp_path / "model")
    model.save_pretrained(folder)
    bundle = npuc.compile(folder, tmp_path / "bundle", soc="SM8650", emulator_check="none")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    pair = tokenizer("why", "because", return_tensors="pt", return_token_type_ids=True)
    assert pair["token_type_ids"].any()
    wanted = model(**pair).logits.sigmoid().item()
    assert npuc.load(bundle.path).rerank("why", ["because"])[0] == pytest.approx(wanted, abs=0.01)

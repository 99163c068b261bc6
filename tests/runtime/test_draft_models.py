"""A draft model in the bundle, or the checkpoint's own prediction head. All weights are seeded."""

import functools
import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import npuc
from npuc.dialects.model.ports import Text
from npuc.dialects.step.simulate import language_models
from npuc.importers import drafts
from npuc.importers.checkpoint import open_checkpoint, read_config
from npuc.ir.interpreter import run_function
from npuc.runtime.device.build import build_runner
from npuc.targets.htp.library import find_libraries
from npuc.tools.compiling.compile import Request
from tests.checkpoints import write_checkpoint, write_json
from tests.commands import files_of, refusal, succeeds
from tests.commands import npuc as command
from tests.importers.families import write_case
from tests.seers import write_seer
from tests.targets.cpu.native import LIMITS, SANITIZED

CONTEXT = 64
ON_CPU = {"mode": "cpu", "context": CONTEXT, "chunk": 16, "gate": False, "draft_quant": "q8_0"}
ON_NPU = ON_CPU | {"mode": "hybrid", "soc": "SM8650", "draft_quant": "w8a16"}
ON_NPU |= {"extra_graphs": False, "calibration_tokens": 256}
PROMPT = list(b"a rose is not a tulip")
extended = pytest.mark.extended


@pytest.fixture(scope="module")
def bundles(small_model, tmp_path_factory):
    """By the model's family and the draft's. A model of the same family is the same model."""

    @functools.cache
    def model(kind):
        folder = tmp_path_factory.mktemp(kind)
        if kind == "stranger":
            return write_checkpoint(folder, seed=5, num_hidden_layers=1, vocab_size=264)
        return small_model if kind == "llama" else write_case(folder, kind)

    @functools.cache
    def of(kind="llama", draft="llama", on_npu=False):
        options = (ON_NPU if on_npu else ON_CPU) | {"draft": model(draft)}
        return npuc.compile(model(kind), tmp_path_factory.mktemp("drafting") / "b", **options)

    return of


def same_reply(model, prompt, **settings):
    """The reply with the default drafter, once it is known to be the one without."""
    drafted = model.generate(prompt, **settings)
    assert drafted.tokens == model.generate(prompt, speculate="none", **settings).tokens
    return drafted


@pytest.mark.parametrize(
    ("kind", "draft", "on_npu"),
    [
        ("llama", "llama", False),
        pytest.param("llama", "llama", True, marks=extended),
        pytest.param("qwen3_5", "qwen3_5", False, marks=extended),
        pytest.param("gemma3", "gemma3", False, marks=extended),
        pytest.param("phi3", "phi3", False, marks=extended),
        pytest.param("llama", "qwen3_5", False, marks=extended),
        pytest.param("qwen3_5", "qwen3_5", True, marks=pytest.mark.exhaustive),
    ],
)
def test_a_good_draft_saves_steps_and_changes_no_token(bundles, kind, draft, on_npu):
    with npuc.Model(bundles(kind, draft, on_npu), threads=1) as model:
        reply = same_reply(model, PROMPT)
        assert reply.stop == "context"
        assert reply.record.draft_steps
        assert kind != draft or reply.steps < len(reply.tokens) / 2.5

        @settings(max_examples=8)
        @given(
            shared=st.integers(0, CONTEXT - 2),
            ending=st.lists(st.integers(0, 287), min_size=1, max_size=2),
            max_tokens=st.integers(1, 20),
            temperature=st.sampled_from([0, 0.7, 2]),
            top_k=st.sampled_from([0, 3]),
            seed=st.integers(0, 9),
        )
        def check(shared, ending, **settings):
            same_reply(model, [*PROMPT, *reply.tokens][:shared] + ending, **settings)

        check()


def test_a_bad_draft_is_soon_left_alone(bundles):
    """Its table is shorter than the model's, too."""
    with npuc.Model(bundles(draft="stranger"), threads=1) as model:
        reply = same_reply(model, [287, 5], temperature=3, seed=1)
    assert 0 < len(reply.record.draft_steps) < reply.steps / 2


def test_the_draft_reads_only_what_is_new(bundles, tmp_path):
    def read(reply):
        return reply.record.draft_steps[0][1]

    with npuc.Model(bundles(), threads=1) as model, model.conversation() as other:
        first = model.generate(PROMPT, max_tokens=12)
        other.generate(PROMPT[::-1], max_tokens=12)
        model._runtime.call("npuc_save", path := os.fsencode(tmp_path / "saved"))
        other._runtime.call("npuc_restore", path)
        going_on, restored = (m.generate([*PROMPT, *first.tokens, 5]) for m in (model, other))
    assert (restored.tokens, restored.steps) == (going_on.tokens, going_on.steps)
    assert restored.record.prefilled == going_on.record.prefilled == 2
    assert len(going_on.record.draft_steps) < len(restored.record.draft_steps)
    assert read(first) == 16


@extended
def test_conversations_keep_their_own_drafts(bundles):
    prompts = [PROMPT, PROMPT[::-1], PROMPT[3:9]]
    with npuc.Model(bundles(on_npu=True), threads=1) as model, ThreadPoolExecutor(3) as pool:
        alone = [model.conversation().generate(each, max_tokens=24) for each in prompts]
        together = [
            *pool.map(lambda each: model.conversation().generate(each, max_tokens=24), prompts)
        ]
    assert [(x.tokens, x.steps) for x in together] == [(x.tokens, x.steps) for x in alone]


@extended
def test_a_schema_is_kept(bundles):
    schema = {"type": "array", "items": {"enum": ["rose", "tulip"]}, "minItems": 2, "maxItems": 3}
    with npuc.Model(bundles(), threads=1) as model:
        reply = same_reply(model, "a", json_schema=schema)
    assert set(json.loads(reply.text)) <= {"rose", "tulip"}


@extended
@pytest.mark.skipif(not find_libraries(), reason="Qualcomm's libraries are not installed")
def test_an_app_drafts_by_default_on_the_emulator(bundles, tmp_path):
    bundle = bundles(on_npu=True)
    succeeds("deploy", bundle.path, "--app", tmp_path / "app")
    shipped = tmp_path / "app" / "bundle"
    assert {"draft/manifest.json", "draft/model.bin"} < files_of(shipped).keys()
    assert os.fsencode(tmp_path.parent) not in b"".join(files_of(shipped).values())
    assert "draft/model.bin" in succeeds("inspect", bundle.path).out

    def run():
        return subprocess.run(
            [build_runner(SANITIZED), shipped, "--emulate", "57"],
            input=json.dumps({"prompt": PROMPT, "max_tokens": 12}),
            capture_output=True,
            text=True,
            env=os.environ | LIMITS | {"LD_LIBRARY_PATH": str(find_libraries())},
        )

    done = run()
    lines = [line.split() for line in done.stdout.splitlines()]
    assert (done.returncode, "runtime error" in done.stderr) == (0, False), done.stderr
    with npuc.Model(bundle, "emulator") as model:
        expected = model.generate(PROMPT, max_tokens=12, speculate="none").tokens
    assert [int(words[1]) for words in lines if words[0] == "token"] == expected
    assert sum(words[0] == "step" for words in lines) < 6
    shutil.copy(bundles().path / "draft/manifest.json", shipped / "draft")
    assert "error damaged draft/manifest.json does not match" in run().stdout


@extended
def test_the_command_tries_the_draft_and_emit_keeps_it(small_model, tmp_path):
    flags = ("--mode", "cpu", "--context", CONTEXT, "--draft", small_model, "--draft-tokens", 200)
    told = succeeds("compile", small_model, *flags, "-o", tmp_path / "a").out
    assert "the first 200 tokens" in told
    assert "tokens a step" in told
    succeeds("emit", tmp_path / "a" / "model.mlir", "--no-gate", "-o", tmp_path / "b")
    run = ("--prompt", "a rose", "--max-tokens", 20, "--format", "json")
    first, second = (command("run", tmp_path / name, *run).json for name in "ab")
    plain = command("run", tmp_path / "a", *run, "--speculate", "none").json
    assert first["tokens"] == second["tokens"] == plain["tokens"]
    assert first["steps"] == second["steps"] < plain["steps"]
    assert first["draft_steps"] > plain["draft_steps"] == 0


def test_what_cannot_draft_is_refused(small_model, small_bundle, tmp_path):
    other = shutil.copytree(small_model, tmp_path / "other")
    definition = json.loads((other / "tokenizer.json").read_text())
    definition["model"]["vocab"] |= {"a": 98, "b": 97}
    write_json(other / "tokenizer.json", definition)
    compile_ = ("compile", small_model, "--soc", "SM8650", "-o", tmp_path / "b")
    for flags, words in {
        ("--draft", other): "its token 97 is 'b', and the model's is 'a'",
        ("--draft", small_model, "--runtime", "genie"): "contradicts --runtime genie",
        ("--draft", small_model, "--verify-rows", 0): "no verify step",
        ("--draft", small_model, "--draft-quant", "q4_0"): "not for the NPU",
        ("--draft-tokens", 9): "no use without a draft model",
    }.items():
        assert words in refusal(*compile_, *flags)
    assert not (tmp_path / "b").exists()
    assert "--draft MODEL" in refusal("run", small_bundle, "--prompt", "a", "--speculate", "model")


def test_a_plan_counts_the_draft(small_model):
    flags = ("compile", small_model, "--soc", "SM8650", "--dry-run", "--format", "json")
    alone, both = (command(*flags, *more).json for more in ((), ("--draft", small_model)))
    assert len(both["shards"]) == 2 * len(alone["shards"])
    assert both["kv_cache"] == 2 * alone["kv_cache"]
    assert both["phone_memory"] > 1.5 * alone["phone_memory"]


def test_a_draft_is_coarse_only_where_that_pays(tmp_path):
    def shape(name, layers, width, vocabulary):
        sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 4 * width}
        sizes |= {"vocab_size": vocabulary, "num_attention_heads": 4, "tie_word_embeddings": True}
        (tmp_path / name).mkdir()
        write_json(tmp_path / name / "config.json", {"model_type": "llama", **sizes})
        return read_config(tmp_path / name)

    large, small, wordy = (
        shape("a", 8, 4096, 32000),
        shape("b", 8, 1024, 32000),
        shape("c", 1, 512, 200_000),
    )
    for quant, expected in (("w8a16", None), ("fast", "fast")):
        request = Request.from_flags(soc="SM8650", quant=quant, draft="b")
        assert request.for_draft(small, large).options.quantization.quant == expected
    assert [*map(request.drafting.tokens_of, (small, wordy))] == [32000, 49152]


def hidden_rows(checkpoint, tokens):
    """The float model's, for each token but the last."""
    module = checkpoint.to_module(None)
    drafts.keep_hidden(function := language_models(module)[0])
    drafts.record_hidden(module, function, [tokens])
    return drafts.recorded_texts(module)[0].added[0]


def write_head(folder, seed=0, **given):
    """Adds the tensors that Qwen3.5's checkpoints have under `mtp`."""
    tensors, random = load_file(folder / "model.safetensors"), np.random.RandomState(seed)
    config = read_config(folder)
    layer, width = f".layers.{min(config.attending)}.", config.width
    shapes = {
        f"layers.0.{n.partition(layer)[2]}": x.shape for n, x in tensors.items() if layer in n
    }
    shapes |= {
        f"{n}.weight": (width,) for n in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    }
    shapes["fc.weight"] = (width, 2 * width)
    for name, shape in shapes.items():
        values = given.get(name, 0.1 * random.standard_normal(shape))
        tensors[f"mtp.{name}"] = np.broadcast_to(values, shape).astype(np.float32, order="C")
    save_file(tensors, folder / "model.safetensors")
    return tensors


@extended
@pytest.mark.parametrize("options", [ON_CPU, ON_NPU], ids=["cpu", "npu"])
def test_a_prediction_head_gets_the_hidden_rows_that_it_was_trained_on(tmp_path, options):
    """It is fitted to map each hidden row of one reply to the next, and ignores the tokens. So it
    guesses right only if the rows reach it unrotated, as real numbers and in their places."""
    folder = write_case(tmp_path / "model", "qwen3_5")
    plain = options | {"draft_quant": None, "verify_rows": 8}
    with npuc.load(folder, threads=1, **plain) as model:
        reply = model.generate(PROMPT, max_tokens=16, speculate="none").tokens
    rows = hidden_rows(open_checkpoint(folder), [*PROMPT, *reply])[len(PROMPT) - 1 :]
    normal = rows / np.sqrt(np.mean(rows**2, 1, keepdims=True))
    mapping = np.linalg.lstsq(normal[:-1], rows[1:], rcond=0.02)[0].T
    idle = ("layers.0.self_attn.o_proj", "layers.0.mlp.down_proj", "norm", "pre_fc_norm_hidden")
    given = {f"{name}.weight": 0 for name in idle} | {
        "fc.weight": np.hstack([0 * mapping, mapping])
    }
    write_head(folder, **given)
    bundle = npuc.compile(folder, tmp_path / "b", **options, verify_rows=8)
    with npuc.Model(bundle, threads=1) as model:
        drafted = same_reply(model, PROMPT, max_tokens=16)
        assert drafted.tokens == reply
        assert (
            drafted.steps <= 6 < model.generate(PROMPT, max_tokens=16, speculate="retrieval").steps
        )
        same_reply(model, PROMPT[:9], temperature=1, seed=3)
    if options is ON_CPU:
        assert npuc.compile(folder, tmp_path / "b", **plain, draft="none").draft is None


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", [("--quant", "fast"), ("--mode", "npu-prefill")], ids=" ".join)
def test_a_whole_checkpoint_compiles_with_its_head_unasked(tmp_path, flags):
    """As they are published, with a vision tower. Its head is random, so it does not pay."""
    write_head(model := write_seer(tmp_path / "model", "qwen3_5"))
    flags += ("--soc", "SM8650", "--context", CONTEXT, "--chunk", 16, "--no-extra-graphs")
    flags += ("--verify-rows", 4, "--calibration-tokens", 128, "--max-kl", 9)
    flags += ("--text-only",) * ("fast" in flags)
    result = succeeds("compile", model, *flags, "--emulator-check", "none", "-o", tmp_path / "b")
    assert "own prediction head" in result.out
    assert "does not pay" in result.err
    with npuc.load(tmp_path / "b", threads=1) as loaded:
        assert same_reply(loaded, PROMPT, max_tokens=12).record.draft_steps


@pytest.mark.oracle
def test_the_head_is_one_of_transformers_layers_over_the_joined_rows(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    folder = write_case(tmp_path / "model", "qwen3_5")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tensors = {name: torch.from_numpy(x) for name, x in write_head(folder).items()}
    config = theirs.config.__class__.from_dict(
        theirs.config.to_dict() | {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    )
    layer = type(theirs.model)(config)
    own = {n.removeprefix("mtp."): x for n, x in tensors.items() if n.startswith("mtp.")}
    assert layer.load_state_dict(own, strict=False).missing_keys == ["embed_tokens.weight"]

    def normed(name, x):
        norm = type(layer.norm)(config.hidden_size, config.rms_norm_eps)
        norm.weight.data = own[f"pre_fc_norm_{name}.weight"]
        return norm(x)

    with torch.no_grad():
        tokens = torch.tensor([PROMPT])
        hidden = theirs.model(tokens).last_hidden_state[:, :-1]
        halves = (
            normed("embedding", theirs.model.embed_tokens(tokens[:, 1:])),
            normed("hidden", hidden),
        )
        joined = torch.cat(halves, -1) @ own["fc.weight"].T
        expected = theirs.lm_head(layer(inputs_embeds=joined).last_hidden_state)[0].numpy()
    checkpoint = open_checkpoint(folder)
    head = drafts.prediction_head(checkpoint)
    (function,) = language_models(head.to_module(None))
    text = Text(PROMPT[1:], added=[hidden_rows(checkpoint, PROMPT)])
    arguments = [np.array(text.tokens, np.int32), text.positions(), *text.added]
    np.testing.assert_allclose(run_function(function, arguments)[0], expected, atol=1e-3)

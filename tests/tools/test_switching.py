"""Adapters that are switched at run time. Each is made after its bundle, and held to its merge."""

import json
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npuc
from npuc.dialects.step.simulate import logits_of
from npuc.importers.model import import_model
from npuc.ir import registry
from npuc.runtime.executors import open_npu
from npuc.runtime.scoring import divergences
from npuc.runtime.stepper import Stepper
from tests.adapters import write_lora
from tests.checkpoints import PlainModel, write_checkpoint
from tests.commands import SMALL, refusal, succeeds
from tests.examples.test_gpt2 import PLUGIN, write_gpt2
from tests.importers.families import write_case
from tests.importers.gguf_files import write_gguf
from tests.passes.quant import planted
from tests.runtime.device.conftest import ndk, phone, sdk  # noqa: F401
from tests.runtime.device.test_app import chat_program, run, written
from tests.targets.cpu.native import SANITIZED
from tests.targets.htp.graphs import needs_backend
from tests.tools.test_serve import serving

ROOM = {"adapter_rank": 4, "context": 64, "chunk": 16}
EXACT = ROOM | {"mode": "cpu", "quant": "f32", "gate": False}
ON_NPU = ROOM | {"soc": "SM8650", "extra_graphs": False, "emulator_check": "none", "gate": False}
TOKENS = [*b"Two rows of words, and so on."]
NORM = "base_model.model.model.norm"
TOWER = "base_model.model.model.vision_model.encoder.layers.0.mlp.fc1"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def home(tmp_path_factory, small_model):
    """A float bundle, and the adapters `a` and `b`, each as a folder and as a file."""
    folder = tmp_path_factory.mktemp("switching")
    npuc.compile(small_model, folder / "bundle", **EXACT)
    write_lora(folder / "a", small_model)
    write_lora(folder / "b", small_model, seed=1, only="mlp", ranks=(3,), use_rslora=True)
    for name in "ab":
        npuc.adapt(folder / "bundle", folder / name, folder / f"{name}.adapter", gate=False)
    return folder


@pytest.fixture(scope="module")
def model(home):
    with npuc.load(home / "bundle", threads=1) as loaded:
        yield loaded


def reply(model, **chosen):
    return model.generate(TOKENS, max_tokens=8, **chosen)


def logits(bundle, file, on="twin", strength=1):
    """Of a prompt, and then of tokens that are decoded."""
    with ExitStack() as stack:
        stepper = stack.enter_context(Stepper(bundle, open_npu(bundle, on, stack, 1), 1))
        stepper.adapt(file, strength)
        rows = [stepper.prefill(TOKENS[:-2], 0)]
        for token in TOKENS[-2:]:
            rows.append(stepper.step([token], [stepper.cached], [-1], [0]))
            stepper.commit([0])
        return np.concatenate(rows)


def check_against_merge(source, folder, limit, compiled=None, lora={}, **flags):  # noqa: B006
    bundle = npuc.compile(compiled or source, folder / "bundle", **flags)
    adapter = write_lora(folder / "lora", source, **{"size": 0.15} | lora)
    npuc.adapt(bundle, adapter, file := folder / "lora.adapter", gate=False)
    base, merged = (logits_of(import_model(each), TOKENS) for each in (source, adapter / "merged"))
    limit = min(limit, divergences(base, merged).mean() / 5)
    assert divergences(logits(bundle, file), merged).mean() < limit
    assert divergences(logits(bundle, None), base).mean() < limit
    return bundle, file


def test_each_adapter_gives_its_merge_and_none_gives_the_base(home, model, small_model):
    for name in ("a", None, "b", "a"):
        plain = PlainModel(home / name / "merged" if name else small_model)
        file = name and home / f"{name}.adapter"
        assert reply(model, adapter=file).tokens == plain.greedy(TOKENS, 8)
        np.testing.assert_allclose(logits(model.bundle, file), plain.logits(TOKENS), atol=0.03)


@pytest.mark.parametrize("strength", [0.5, -1.5, 0])
def test_a_strength_scales_the_change(home, model, small_model, tmp_path, strength):
    weaker = write_lora(tmp_path, small_model, size=0.3 * abs(strength))
    plain, base = PlainModel(weaker / "merged"), PlainModel(small_model).weights
    plain.weights = {
        k: base[k] + np.sign(strength) * (x - base[k]) for k, x in plain.weights.items()
    }
    found = logits(model.bundle, home / "a.adapter", strength=strength)
    np.testing.assert_allclose(found, plain.logits(TOKENS), atol=0.03)


def test_a_cache_serves_only_the_adapter_and_strength_that_made_it(home, model):
    a, b = home / "a.adapter", home / "b.adapter"
    turns = [{}, {"adapter": a}, {"adapter": a, "adapter_strength": 0.5}, {"adapter": b}, {}]
    reply(model, adapter=b)
    for chosen in turns:
        first, again = reply(model, **chosen), reply(model, **chosen)
        assert (first.record.prefilled, again.record.prefilled) == (len(TOKENS), 1)
        assert first.tokens == again.tokens


def test_conversations_keep_their_own_adapters_step_by_step(home, model):
    files = [home / "a.adapter", None, home / "b.adapter"]
    alone = [reply(model, adapter=file).tokens for file in files]
    with ExitStack() as stack, ThreadPoolExecutor(3) as threads:
        each = [stack.enter_context(model.conversation()) for _ in files]
        streams = [
            m.stream(TOKENS, max_tokens=8, adapter=f) for m, f in zip(each, files, strict=True)
        ]
        in_turn = zip(*(stream.stream_tokens() for stream in streams), strict=True)
        assert [*map(list, zip(*in_turn, strict=True))] == alone
        assert [*threads.map(lambda m, f: reply(m, adapter=f).tokens, each, files)] == alone


def test_run_takes_a_folder_or_a_file(home):
    words = ("run", home / "bundle", "--prompt", "Hi", "--max-tokens", "6", "--format", "json")
    flags = ([], ["--adapter", home / "b"], ["--adapter", home / "b.adapter"])
    base, from_folder, from_file = (succeeds(*words, *each).json["tokens"] for each in flags)
    assert base != from_folder == from_file
    assert "needs --adapter" in refusal(*words, "--adapter-strength", "0.5")
    assert "no such file" in refusal(*words, "--adapter", home / "c.adapter")


def test_a_file_for_another_bundle_is_refused(home, assistant, tmp_path):
    other = shutil.copytree(home / "bundle", tmp_path / "other")
    (other / "manifest.json").write_bytes((other / "manifest.json").read_bytes() + b"\n")
    flag = ("--adapter", home / "a.adapter")
    assert "is for another bundle" in refusal("run", other, "--prompt", "Hi", *flag)
    assert "is for another bundle" in refusal("deploy", other, "--app", tmp_path / "app", *flag)
    assert "has no room" in refusal("run", assistant, "--prompt", "Hi", *flag)
    assert "--adapter-rank" in refusal("adapt", assistant, home / "a", "-o", tmp_path / "a")


@settings(max_examples=8)
@given(place=st.floats(0, 1, exclude_max=True), cuts=st.booleans())
def test_a_damaged_file_is_refused_and_changes_nothing(home, model, place, cuts):
    data, expected = bytearray((home / "a.adapter").read_bytes()), reply(model).tokens
    data[at := int(place * len(data))] ^= 4
    (file := home / "damaged.adapter").write_bytes(data[:at] if cuts else data)
    with pytest.raises(npuc.InputError, match=r"is damaged|is not a file that"):
        reply(model, adapter=file)
    assert reply(model).tokens == expected


@pytest.mark.parametrize("change", [{"rows": 999}, {"columns": 1}, {"name": "stray"}])
def test_a_file_cannot_write_outside_its_tensors(home, model, tmp_path, change):
    data = (home / "a.adapter").read_bytes()
    end = 12 + int.from_bytes(data[8:12], "little")
    (header := json.loads(data[12:end]))["tensors"][0] |= change
    text = json.dumps(header).encode()
    body = data[:8] + len(text).to_bytes(4, "little") + text + data[end:-4]
    (tmp_path / "a").write_bytes(body + zlib.crc32(body).to_bytes(4, "little"))
    with pytest.raises(npuc.InputError, match=r"rows|wrong size|stray tensor"):
        reply(model, adapter=tmp_path / "a")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"more": {f"{QUERY}.lora_magnitude_vector": np.ones(64, "f4")}}, "DoRA"),
        ({"more": {f"{NORM}.weight": np.ones(64, "f4")}}, "(modules_to_save), at model.norm"),
        (
            {"more": {f"{QUERY}.lora_B.weight": np.full((64, 2), np.nan, "f4")}, "ranks": (2,)},
            "NaN",
        ),
        ({"more": {f"{TOWER}.lora_A.weight": np.ones((2, 8), "f4")}}, "changes vision_model"),
        ({"ranks": (5,)}, "compile with --adapter-rank 5"),
        ({"peft_type": "IA3"}, "is not LoRA"),
    ],
)
def test_what_cannot_switch_is_refused_by_name(home, small_model, tmp_path, changes, named):
    adapter = write_lora(tmp_path / "lora", small_model, **changes)
    assert named in refusal("adapt", home / "bundle", adapter, "-o", tmp_path / "file")
    assert not (tmp_path / "file").exists()


@pytest.mark.extended
def test_room_in_chosen_projections_and_a_checkpoint_that_has_moved(home, tmp_path):
    source = write_checkpoint(tmp_path / "model")
    bundle = npuc.compile(
        source, tmp_path / "bundle", **EXACT, adapter_module=["gate_proj,up_proj"]
    )
    words = (
        "adapt",
        bundle.path,
        "-o",
        tmp_path / "file",
        "--model",
        source.rename(tmp_path / "m"),
    )
    assert "layers.0.mlp.down_proj, which has no room" in refusal(*words, home / "b")
    fitting = write_lora(tmp_path / "lora", tmp_path / "m", only="up_proj")
    assert succeeds(*words, fitting, "--format", "json").json["gate"]["kl"] < 1e-5
    (text := tmp_path / "text.txt").write_text("A line to score. " * 8)
    assert npuc.evaluate(home / "bundle", text.read_text(), adapter=home / "a").kl < 1e-5
    flags = ("--mode", "cpu", "--adapter-rank", "4", "--adapter-module", "q_prog")
    assert "mean 'q_proj'" in refusal("compile", tmp_path / "m", *flags, "-o", tmp_path / "b")


@pytest.mark.extended
@needs_backend
def test_factors_pass_through_every_rewrite_and_repair(tmp_path):
    source = planted.write_planted(tmp_path / "model", planted.several)
    bundle, _ = check_against_merge(source, tmp_path, 0.004, lora={"only": "mlp"}, **ON_NPU)
    assert {"split_channels", "shrink_rows"} <= {
        x["remedy"] for x in bundle.manifest.reports["repairs"]
    }


@pytest.mark.extended
@needs_backend
def test_a_folded_shift_and_a_fused_transposed_weight_follow_the_adapter(tmp_path):
    with registry.loaded([PLUGIN]):
        lora = {"only": ".c_", "fan_in_fan_out": True}
        flags = ON_NPU | {"mode": "npu-prefill"}
        bundle, _ = check_against_merge(
            write_gpt2(tmp_path / "m"), tmp_path, 0.004, lora=lora, **flags
        )
    assert {name[:3] for name in bundle.manifest.held if name.endswith(".shift")} == {"cpu", "npu"}


@pytest.mark.extended
@needs_backend
@pytest.mark.parametrize("soc", ["SM8650", pytest.param("SM8350", marks=pytest.mark.exhaustive)])
def test_the_emulator_and_the_runner_agree_with_the_twin(small_model, tmp_path, soc):
    flags = ON_NPU | {"soc": soc, "emulator_check": "sample"}
    bundle, file = check_against_merge(small_model, tmp_path, 0.01, **flags)
    assert any("layer" in each["part"] for each in bundle.manifest.reports["emulator"]["checked"])
    assert divergences(logits(bundle, file, "emulator"), logits(bundle, file)).mean() < 0.002
    with npuc.Model(bundle, "emulator") as lent, npuc.Model(bundle, "emulator", native=True) as own:
        expected = lent.generate("Hi", max_tokens=3, adapter=file).tokens
        assert own.generate("Hi", max_tokens=3).tokens != expected
        assert own.generate("Hi", max_tokens=3, adapter=file).tokens == expected


@pytest.mark.extended
@needs_backend
def test_an_overflow_is_refused_and_fits_as_a_sample(small_model, tmp_path):
    large = write_lora(tmp_path / "large", small_model, size=2, only="v_proj")
    aligned = write_lora(tmp_path / "aligned", small_model, size=0.4, ranks=(4,))
    flags = (*SMALL, "--adapter-rank", "4", "--no-gate", "-o", bundle := tmp_path / "bundle")
    succeeds("compile", small_model, *flags)
    words = ("-o", file := tmp_path / "file")
    said = refusal("adapt", bundle, large, *words, status=1)
    assert "as there is room for" in said
    assert f"--adapter-sample {large}" in said
    assert "values clipped" in refusal(
        "adapt", bundle, aligned, *words, "--max-kl", "0.001", status=1
    )
    assert not file.exists()
    succeeds("compile", small_model, *flags, "--adapter-sample", large)
    assert succeeds("adapt", bundle, large, *words, "--format", "json").json["gate"]["kl"] < 0.02


@pytest.mark.exhaustive
@needs_backend
@pytest.mark.parametrize(
    ("case", "flags"),
    [
        ("phi3", {"max_shard_size": "60kB"}),
        ("gemma3", {"soc": "SM8450"}),
        ("qwen3_5", {}),
        ("lfm2", {"mode": "cpu", "soc": None, "extra_graphs": None}),
        ("granitemoe", {}),
        ("granite", {"attention_on": "cpu", "pin": ["layers.1.mlp=cpu"]}),
    ],
)
def test_other_families_and_placements(tmp_path, case, flags):
    check_against_merge(write_case(tmp_path / "model", case), tmp_path, 0.02, **ON_NPU | flags)


@pytest.mark.extended
def test_a_gguf_file_takes_the_adapter_of_its_original(small_model, tmp_path):
    in_gguf = write_gguf(tmp_path / "base.gguf", small_model)
    check_against_merge(small_model, tmp_path, 0.01, in_gguf, **EXACT | {"quant": None})


@pytest.mark.extended
def test_the_servers_model_field_chooses_an_adapter(home, model):
    def completion(client, name, **fields):
        asked = {"prompt": TOKENS, "max_tokens": 8, "temperature": 0, "extra_body": fields}
        return client.completions.create(model=name, **asked).choices[0].text

    a, b = home / "a.adapter", home / "b.adapter"
    with serving(home / "bundle", "--adapter", a, "--adapter", f"second={b}") as client:
        assert [each.id for each in client.models.list()] == ["bundle", "a", "second"]
        for name, file in {"a": a, "bundle": None, "second": b}.items():
            assert completion(client, name) == reply(model, adapter=file).text
        half = reply(model, adapter=a, adapter_strength=0.5).text
        assert completion(client, "a", adapter_strength=0.5) == half
        with pytest.raises(openai.NotFoundError):
            completion(client, "b")
        with pytest.raises(openai.BadRequestError, match="'adapter' is not supported"):
            completion(client, "bundle", adapter=str(a))


@pytest.mark.extended
def test_an_app_carries_adapters_and_its_saved_cache_knows_them(home, tmp_path):
    app = written(home / "bundle", tmp_path / "app", "--adapter", home / "a.adapter") / "bundle"
    shared = ("--system", "Be brief.", "--max-tokens", "8", "--threads", "1")
    replies = set()
    for name, strength in (("a", "1"), ("a", "0.5"), (home / "b.adapter", "1"), ("a", "1")):
        flags = (*shared, "--adapter-strength", strength, "--adapter")
        file = home / "a.adapter" if name == "a" else name
        expected = succeeds("run", home / "bundle", "--prompt", "Hi", *flags, file).out
        saved = ("--cache", tmp_path / "cache")
        assert run(chat_program(SANITIZED), app, *saved, *flags, name, stdin="Hi") == expected
        replies.add(expected)
    assert len(replies) == 3
    said = run(chat_program(SANITIZED), app, "--adapter", "b", stdin="Hi", status=2)
    assert "carries no adapter called b" in said


@pytest.mark.extended
def test_deploy_pushes_an_adapter_to_a_phone(home, model, phone):  # noqa: F811
    flags = ("--prompt", "Hi", "--max-tokens", "6", "--adapter", home / "a.adapter")
    expected = model.generate("Hi", max_tokens=6, adapter=home / "a.adapter").tokens
    assert (
        succeeds("deploy", home / "bundle", *flags, "--format", "json").json["tokens"] == expected
    )
    script = succeeds("deploy", home / "bundle", *flags, "--dry-run").out
    assert '"adapter": "adapters/a.adapter"' in script
    assert f"push --sync {home}/a.adapter" in script

import json

import pytest

from tests.checkpoints import write_checkpoint
from tests.commands import SMALL, npuc, refusal

LLAMA_2_7B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
}


@pytest.fixture
def dry_run(tmp_path, monkeypatch):
    """Plans a folder that holds only a configuration, on a host with room to spare."""
    room = type("Room", (), {"free": 10**12, "total": 16 * 10**9})
    monkeypatch.setattr("shutil.disk_usage", lambda _: room)
    monkeypatch.setattr("psutil.virtual_memory", lambda: room)

    def run(*flags, **config):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA_2_7B | config))
        result = npuc(
            "compile", tmp_path, "--soc", "SM8650", "--dry-run", "--format", "json", *flags
        )
        return result.status, json.loads(result.out), result.err

    run.room = room
    return run


def test_a_7b_model_is_sharded_evenly_without_being_told(dry_run):
    status, plan, _ = dry_run("--quant", "w4a16")
    assert (status, plan["parameters"], plan["kv_cache"]) == (
        0,
        6_738_415_616,
        2 * 32 * 4096 * 1024,
    )
    sizes = [shard["weights"] for shard in plan["shards"]]
    assert 3.5e9 < sum(sizes) < 4e9
    assert max(sizes) < 1.15 * sum(sizes) / len(sizes) < 2**31
    assert plan["host_memory"] < 0.75 * dry_run.room.total


def test_experts_take_more_of_the_hosts_memory_than_other_weights(dry_run):
    shape = {"num_hidden_layers": 1, "hidden_size": 1024, "vocab_size": 256}
    experts = {"model_type": "mixtral", "num_local_experts": 16, "num_experts_per_tok": 2}
    dense, mixed = (
        dry_run("--no-extra-graphs", **shape, **each)[1]["shards"][0]
        for each in ({"intermediate_size": 65536}, {"intermediate_size": 4096, **experts})
    )
    assert mixed["weights"] == pytest.approx(dense["weights"], rel=0.01)
    assert 1.5 < mixed["host_memory"] / dense["host_memory"] < 1.8


def test_room_for_adapters_takes_the_phones_memory(dry_run):
    room = ("--adapter-rank", "8")
    none, some, every = (
        dry_run(*flags, num_hidden_layers=2)[1]["phone_memory"]
        for flags in ((), (*room, "--adapter-module", "q_proj,v_proj"), room)
    )
    assert some - none == 2 * 8 * 2 * (4096 + 4096)
    assert every - none == 2 * 8 * (4 * (4096 + 4096) + 3 * (4096 + 11008))


@pytest.mark.extended
def test_more_memory_gives_fewer_shards(dry_run):
    flags = ("--quant", "w4a16", "--context", "512")
    plans = [dry_run(*flags, "--max-memory", f"{size}GB")[1] for size in (8, 16, 64)]
    assert [len(plan["shards"]) for plan in plans] == [11, 5, 4]
    assert plans[0]["host_memory"] < 8e9 < plans[1]["host_memory"] < 16e9


def test_a_large_model_gets_rungs_and_a_verify_step_unless_each_is_a_copy(dry_run, tmp_path):
    dry_run(hidden_size=2048, intermediate_size=8192, num_hidden_layers=24)
    words = ("compile", tmp_path, "--context", 4096, "--print-pipeline", "--soc")
    steps = "prefill=[128x4096 128x1024] decode=[1 1x1024] verify=[16 16x1024]"
    assert steps in npuc(*words, "SM8650", "--max-memory", "18GB").out
    assert "{universal=32" in npuc(*words, "SM8450").out.replace('"', "")


def test_the_option_that_a_refusal_offers_makes_it_fit(dry_run):
    status, plan, _ = dry_run("--max-memory", "3GB")
    assert (status, plan["ok"]) == (1, False)
    for remedy in plan["diagnostics"][0]["help"]:
        assert dry_run("--max-memory", "3GB", *remedy.partition(": ")[2].split())[0] == 0


def test_what_no_phone_holds_is_refused(dry_run):
    status, _, err = dry_run("--context", "131072", max_position_embeddings=131072)
    assert (status, "on the phone" in err, "smaller --context" in err) == (1, True, True)


def test_a_compile_is_refused_before_it_looks_for_weights(dry_run, tmp_path):
    dry_run()
    dry_run.room.free = 10**9
    message = refusal("compile", tmp_path, "--soc", "SM8650", "-o", tmp_path / "out", status=1)
    assert "which has 1.0 GB free" in message


@pytest.mark.extended
def test_the_plan_has_the_shards_that_are_then_made(tmp_path):
    model = write_checkpoint(tmp_path / "model", "qwen2", num_hidden_layers=3)
    words = ("compile", model, *SMALL, "--max-shard-size", "70kB", "--format", "json")
    planned = npuc(*words, "--dry-run").json["shards"]
    assert len(planned) == len(npuc(*words, "-o", tmp_path / "bundle").json["binaries"]) == 3

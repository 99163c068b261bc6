import json
import os
import resource
import shutil
import signal

import pytest

from npuc.targets.bundle.manifest import Bundle
from npuc.targets.htp.backend import read_metadata
from tests.checkpoints import write_checkpoint
from tests.commands import SMALL, files_of, npuc, refusal, start_npuc, succeeds
from tests.importers.families import write_case

# Stops the process with a signal as a stage starts, and lists the stages that it ran.
STOP_AT = """
import os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits none
from npuc.tools.cli.support import display
from npuc.tools.compiling import jobs, staging
jobs.cores = lambda: 1  # beside the gate, a small binary may be done before its stages are shown
staging._PARSE_SECONDS_AN_OP = 0
started = display._Display.started
def watch(self, title):
    print("stage:", title, file=sys.stderr, flush=True)
    is_rehearsal = any(each.title == "check the target" for each in self._stages)
    if title.startswith({stage!r}) and not is_rehearsal:
        os.kill(os.getpid(), {signal})
    started(self, title)
display._Display.started = watch
"""


def compile_until(stage, how, model, output, cache):
    prelude = STOP_AT.format(stage=stage, signal=int(how))
    environment = os.environ | {"NPUC_CACHE": str(cache)}
    process = start_npuc("compile", model, *SMALL, "-o", output, prelude=prelude, env=environment)
    err = process.communicate()[1]
    return process.returncode, err


def reproducible(bundle):
    """The vendor's binary has addresses in it, so only its size repeats."""
    files = files_of(bundle)
    manifest = json.loads(files.pop("manifest.json"))
    del manifest["files"]["model.bin"]["crc32"], manifest["checksum"]
    return files | {"model.bin": len(files["model.bin"]), "manifest": manifest}


@pytest.mark.extended
def test_a_killed_compile_resumes_to_the_same_bundle(small_model, small_bundle, tmp_path):
    output, cache = tmp_path / "out" / "bundle", tmp_path / "cache"
    for stage in ("quantize", "write IR", "finalize token", "write the manifest"):
        status, err = compile_until(stage, signal.SIGKILL, small_model, output, cache)
        assert status == -signal.SIGKILL
        assert not output.exists()
        assert ("stage: calibrate" in err) == (stage == "quantize")
    status, err = compile_until("never", 0, small_model, output, cache)
    assert (status, "stage: finalize" in err) == (0, False)
    assert reproducible(output) == reproducible(small_bundle)
    assert list(output.parent.iterdir()) == [output]


@pytest.mark.extended
def test_ctrl_c_leaves_an_earlier_bundle_whole(small_model, small_bundle, tmp_path):
    output = shutil.copytree(small_bundle, tmp_path / "out" / "bundle")
    status, err = compile_until("finalize", signal.SIGINT, small_model, output, tmp_path / "cache")
    assert (status, "interrupted" in err, "Traceback" in err) == (130, True, False)
    assert files_of(output) == files_of(small_bundle)
    assert list(output.parent.iterdir()) == [output]


@pytest.mark.extended
def test_a_full_disk_leaves_an_earlier_bundle_whole(small_model, small_bundle, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    output = shutil.copytree(small_bundle, tmp_path / "bundle")
    process = start_npuc("compile", small_model, *SMALL, "-o", output, preexec_fn=limit_files)
    err = process.communicate()[1]
    assert (process.returncode, "cannot write" in err, "Traceback" in err) == (2, True, False)
    assert files_of(output) == files_of(small_bundle)
    assert list(tmp_path.iterdir()) == [output]


@pytest.mark.extended
def test_two_compiles_at_once_do_not_collide(small_model, small_bundle, tmp_path):
    environment = os.environ | {"NPUC_CACHE": str(tmp_path / "cache")}
    words = ("compile", small_model, *SMALL, "-o", tmp_path / "bundle")
    for process in [start_npuc(*words, env=environment) for _ in range(2)]:
        assert (process.communicate(), process.returncode)[1] == 0
    assert reproducible(tmp_path / "bundle") == reproducible(small_bundle)


@pytest.mark.extended
def test_changed_weights_are_never_served_from_the_cache(tmp_path):
    def tokens(seed):
        model = write_checkpoint(tmp_path, seed=seed, num_hidden_layers=1)
        flags = ("--prompt", "abc", "--max-tokens", "4", "--format", "json")
        return npuc("run", model, *SMALL, *flags).json["tokens"]

    assert tokens(0) != tokens(1)


@pytest.mark.extended
def test_several_socs_get_a_bundle_each(small_model, tmp_path):
    flags = ("--soc", "8gen1", "--jobs", "2", "--max-memory", "2GB", "--format", "json")
    result = npuc("compile", small_model, *SMALL, *flags, "-o", tmp_path).json
    assert [bundle["soc"] for bundle in result["bundles"]] == ["SM8650", "SM8450"]
    models = [read_metadata(tmp_path / soc / "model.bin").soc_model for soc in ("SM8650", "SM8450")]
    assert models == [57, 36]
    assert files_of(tmp_path / "SM8650/model.weights") != {}


@pytest.mark.extended
def test_weights_are_stored_once_when_shared(tmp_path):
    model = write_checkpoint(tmp_path / "model", hidden_size=256, intermediate_size=1024)
    sizes = []
    for flag in ("--share-weights", "--no-share-weights"):
        succeeds("compile", model, *SMALL, "--no-gate", flag, "-o", tmp_path / "bundle")
        sizes.append((tmp_path / "bundle/model.bin").stat().st_size)
    assert sizes[0] < 0.6 * sizes[1]


@pytest.mark.extended
def test_shards_are_built_on_a_dask_cluster(small_model, tmp_path, monkeypatch):
    from distributed import Client, LocalCluster

    words = ("compile", small_model, *SMALL, "--max-shard-size", "55kB")
    settings = {"n_workers": 1, "dashboard_address": None, "host": "127.0.0.1"}
    # The worker has a cache of its own, as it would on another machine.
    with LocalCluster(env={"NPUC_CACHE": str(tmp_path / "far")}, **settings) as cluster:
        monkeypatch.setenv("NPUC_CACHE", str(tmp_path / "near"))
        succeeds(*words, "--cluster", cluster.scheduler_address, "-o", tmp_path / "bundle")
        with Client(cluster) as client:
            assert (
                client.run(lambda dask_worker: dask_worker.state.executed_count).popitem()[1] == 3
            )
    run = ("run", tmp_path / "bundle", "--prompt", "a", "--max-tokens", "4", "--format", "json")
    assert npuc(*run, "--on", "emulator").json["tokens"] == npuc(*run).json["tokens"]


@pytest.mark.extended
@pytest.mark.parametrize("deaths", [1, 3])
def test_a_job_whose_worker_dies_is_tried_again(small_model, tmp_path, monkeypatch, deaths):
    from distributed import Client, LocalCluster, WorkerPlugin

    class Dying(WorkerPlugin):
        def transition(self, key, start, finish, **others):
            if finish == "executing" and len(list(tmp_path.glob("died-*"))) < deaths:
                (tmp_path / f"died-{os.getpid()}").touch()
                os._exit(1)

    monkeypatch.setenv("NPUC_CACHE", str(tmp_path / "cache"))
    settings = {"n_workers": 1, "dashboard_address": None, "host": "127.0.0.1"}
    with LocalCluster(**settings) as cluster, Client(cluster) as client:
        client.register_plugin(Dying())
        flags = ("--no-gate", "--cluster", cluster.scheduler_address, "-o", tmp_path / "bundle")
        result = npuc("compile", small_model, *SMALL, *flags)
    assert len(list(tmp_path.glob("died-*"))) == deaths
    assert result.status == (0 if deaths == 1 else 2), result.err
    assert ("failed 3 times" in result.err) == (deaths == 3) != (tmp_path / "bundle").exists()


def test_receipts_are_cleared_with_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NPUC_CACHE", str(tmp_path))
    for part in ("receipts", "digests"):
        (tmp_path / part).mkdir()
        (tmp_path / part / "0123abcd.receipt").write_text("checked")
    assert npuc("cache", "clear", "--format", "json").json["bytes"] == 14
    assert not list(tmp_path.rglob("*.receipt"))


def test_a_model_with_state_is_compiled_twice_to_one_folder(tmp_path):
    words = ("compile", write_case(tmp_path / "model", "lfm2"), "--mode", "cpu", "--no-gate")
    for context in (32, 64):
        succeeds(*words, "--context", context, "--chunk", 8, "-o", tmp_path / "bundle")
    assert Bundle.open(tmp_path / "bundle").manifest.context == 64


@pytest.mark.extended
def test_clearing_the_cache_breaks_nothing_saved(small_model, tmp_path, monkeypatch):
    monkeypatch.setenv("NPUC_CACHE", str(cache := tmp_path / "cache"))
    succeeds("compile", small_model, *SMALL, "-o", tmp_path / "first")
    (cache / "notes.txt").write_text("not ours")
    assert npuc("cache", "--format", "json").json["bytes"] > 100_000
    assert "removed" in succeeds("cache", "clear").out
    assert npuc("cache", "--format", "json").json["bytes"] == 0
    assert (cache / "notes.txt").exists()
    succeeds("emit", tmp_path / "first/model.mlir", "-o", tmp_path / "second")
    assert files_of(tmp_path / "second/graphs") == files_of(tmp_path / "first/graphs")


def test_a_folder_of_the_users_is_never_replaced(small_model, tmp_path):
    (tmp_path / "thesis.txt").write_text("years of work")
    assert "is not a bundle" in refusal("compile", small_model, *SMALL, "-o", tmp_path)
    # What `npuc import -o model.mlir` leaves looks a little like a bundle.
    succeeds("import", small_model, "-o", tmp_path / "model.mlir")
    assert "is not a bundle" in refusal("compile", small_model, *SMALL, "-o", tmp_path)
    assert (tmp_path / "thesis.txt").read_text() == "years of work"


def test_the_shells_own_folder_is_not_pulled_from_under_it(small_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "such as -o bundle" in refusal("compile", small_model, *SMALL, "-o", ".")


def test_a_file_added_to_a_bundle_is_never_lost(small_model, small_bundle, tmp_path):
    output = shutil.copytree(small_bundle, tmp_path / "bundle")
    (output / "notes.txt").write_text("mine")
    assert "notes.txt" in refusal("compile", small_model, *SMALL, "-o", output)
    assert (output / "notes.txt").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "add, say, --soc SM8650"),
        (("--soc", "SN8650"), "did you mean 'SM8650"),
        (("--soc", "SM8650", "--contxt", "5"), "did you mean '--context'?"),
        (("--soc", "SM8650", "--mode", "hybird"), "did you mean 'hybrid'?"),
        (("--soc", "SM8650", "--chunk", "0"), "--chunk must be at least 1"),
        (("--soc", "SM8650", "--context", "64", "--chunk", "65"), "--chunk 65 is more than"),
        (("--soc", "SM8650", "--context", "10000000"), "--context must be at most 131072"),
        (("--soc", "SM8650", "--ngram", "4"), "--ngram needs --mode lookahead"),
        (("--soc", "SM8650", "--pipeline=name-tensor"), "did you mean 'name-tensors'?"),
        (("--soc", "SM8650", "--pipeline=name-tensors"), "still has open rows"),
        (("--soc", "SM8650", "--max-memory", "lots"), "--max-memory is not a size"),
    ],
)
def test_bad_options_are_named(small_model, tmp_path, flags, message):
    assert message in refusal("compile", small_model, *flags, "-o", tmp_path / "bundle")
    assert list(tmp_path.iterdir()) == []


def test_an_unknown_command_gets_the_nearest():
    assert "did you mean 'compile'?" in refusal("complie")
    assert "compile" in succeeds("--help").out

"""Records what a release writes: `python -m tests.compatibility.record CHECKOUT`.

CHECKOUT is the release's source, installed in its own `.venv`. Run this once for each release, and
never change an archive afterwards: it stands for the files that users have.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from npuc.targets.htp.library import find_libraries
from tests.checkpoints import PlainModel, write_checkpoint, write_json
from tests.compatibility.surface import surface_of
from tests.examples.test_lora import write_adapter
from tests.importers.families import write_case

HERE = Path(__file__).parent
# Bundles remember where their checkpoint was, so the place says nothing of who recorded them.
PLACE = Path("/tmp/npuc-release")
SHAPE = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
SIZES = ("--context", "32", "--chunk", "8")
NPU = ("--soc", "SM8650", "--no-extra-graphs", *SIZES)
BUNDLES = {
    "hybrid": NPU,
    "lookahead": (*NPU, "--mode", "lookahead"),
    "npu-prefill": (*NPU, "--mode", "npu-prefill"),
    "cpu": (*SIZES, "--mode", "cpu"),
    "shards": (*NPU, "--max-shard-size", "24kB"),
    "w4a16": (*NPU, "--quant", "w4a16", "--calibration-tokens", "512"),
    "genie": (*NPU, "--runtime", "genie"),
}
# Models with windows, with recurrent state, and with LongRoPE, in the release that first took them.
OTHER_MODELS = {
    "windows": ("gemma3", NPU),
    "windows-cpu": ("gemma3", BUNDLES["cpu"]),
    "state": ("lfm2", NPU),
    "state-cpu": ("qwen3_5", BUNDLES["cpu"]),
    "longrope-cpu": ("phi3", BUNDLES["cpu"]),
}
WITH_SAVED_CACHES = ("cpu", "hybrid", "windows-cpu", "state", "state-cpu")
# Each stage ends before the first run of this pass.
STAGES = {
    "imported": "expand-ops",
    "float": "fold-norms",
    "quantized": "bind-kv-cache",
    "cached": "specialize",
    "steps": "partition",
    "graphs": "lower-to-qnn",
    "lowered": None,
}
STEPS = 5


class Release:
    def __init__(self, checkout):
        self.checkout = Path(checkout).absolute()

    def run(self, program, *words):
        command = [self.checkout / ".venv" / "bin" / program, *map(str, words)]
        variables = os.environ | {"NPUC_CACHE": f"{PLACE}-cache", "PYTHONDONTWRITEBYTECODE": "1"}
        done = subprocess.run(command, cwd=PLACE, env=variables, check=True, stdout=subprocess.PIPE)
        return done.stdout.decode()

    def reply(self, bundle, prompt):
        flags = ("--raw", "--max-tokens", STEPS, "--format", "json")
        return json.loads(self.run("npuc", "run", bundle, "--prompt", prompt, *flags))


def record_bundles(release, prompt):
    for name, flags in BUNDLES.items():
        release.run("npuc", "compile", "model", *flags, "-o", f"bundles/{name}")
    for name, (case, flags) in OTHER_MODELS.items():
        model = write_case(PLACE / "other", case, hidden_size=64, intermediate_size=64)
        release.run("npuc", "compile", model, *flags, "-o", f"bundles/{name}")
        shutil.rmtree(model)
    return {n: release.reply(f"bundles/{n}", prompt)["tokens"] for n in BUNDLES | OTHER_MODELS}


def built_app(app):
    """`app.c`, built with the project that `npuc deploy --app` wrote in `app`/llm."""
    shutil.copy(HERE / "app.c", app)
    (app / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.18)\nproject(app C)\nadd_subdirectory(llm)\n"
        "add_executable(app app.c)\ntarget_link_libraries(app PRIVATE npuc)\n"
    )
    subprocess.run(["cmake", "-S", app, "-B", app / "build"], check=True)
    subprocess.run(["cmake", "--build", app / "build", "--target", "app"], check=True)
    return app / "build" / "app"


def run_app(program, bundle, action, cache):
    """How many tokens of the prompt the cache held, and then the reply's."""
    variables = os.environ | {"LD_LIBRARY_PATH": str(find_libraries())}
    command = [program, bundle, action, cache]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return [*map(int, done.stdout.splitlines()[-1].split())]


def record_caches(release):
    (PLACE / "caches").mkdir()
    replies, app = {}, PLACE / "app"
    for name in WITH_SAVED_CACHES:
        release.run("npuc", "deploy", f"bundles/{name}", "--app", app / "llm")
        given = (built_app(app), app / "llm" / "bundle")
        run_app(*given, "save", PLACE / "caches" / name)
        replies[name] = run_app(*given, "restore", PLACE / "caches" / name)
    shutil.rmtree(app)
    return replies


def record_stages(release):
    """Writes the IR of each stage, and returns the passes that remain after it."""
    pipeline = release.run("npuc", "compile", *NPU, "--print-pipeline")
    (PLACE / "pipeline.txt").write_text(pipeline)
    passes, source, remaining = re.findall(r"[\w-]+(?:\{.*?\})?", pipeline), None, {}
    (PLACE / "ir").mkdir()
    for stage, following in STAGES.items():
        names, path = [*(each.partition("{")[0] for each in passes), None], f"ir/{stage}.mlir"
        done, passes = passes[: names.index(following)], passes[names.index(following) :]
        if source:
            release.run("npuc-opt", source, f"--pipeline={','.join(done)}", "-o", path)
        else:
            release.run("npuc", "import", "model", "-o", path)
        source, remaining[stage] = path, ",".join(passes)
    # The one edit: the checkpoint moves with the archive, so the IR names it from its own folder.
    for path in (PLACE / "ir").glob("*.mlir"):
        path.write_text(path.read_text().replace(f' = "{PLACE}/model/', ' = "../model/'))
    return remaining


def record_plugin(release):
    shutil.copy(release.checkout / "examples" / "npuc-lora" / "npuc_lora.py", PLACE)
    merged = PlainModel(PLACE / "model")
    write_adapter(PLACE / "adapter", merged)
    prompt, tokens = merged.clear_prompt(steps=STEPS)
    assert PlainModel(PLACE / "model").greedy(list(prompt.encode()), STEPS) != tokens
    return {"prompt": prompt, "tokens": tokens}


def anonymous(entry):
    entry.uid = entry.gid = entry.mtime = 0
    entry.uname = entry.gname = ""
    return entry


def record(release):
    prompt, tokens = PlainModel(
        write_checkpoint(PLACE / "model", dtype="bfloat16", **SHAPE)
    ).clear_prompt(steps=STEPS)
    shutil.copy(HERE / "program.py", PLACE)
    names = "import json, npuc, npuc.plugin as p; print(json.dumps([npuc.__all__, p.__all__]))"
    facts = {
        "prompt": prompt,
        "tokens": tokens,
        "stages": record_stages(release),
        "program": json.loads(release.run("python", "program.py", "model", "scratch", prompt)),
        "bundles": record_bundles(release, prompt),
        "caches": record_caches(release),
        "plugin": record_plugin(release),
        "names": json.loads(release.run("python", "-c", names)),
        "surface": surface_of(
            lambda *words: release.run("npuc", *words),
            lambda *words: release.run("npuc-opt", *words),
        ),
        "json": {
            "run": list(release.reply("bundles/hybrid", prompt)),
            "inspect": list(
                json.loads(release.run("npuc", "inspect", "bundles/hybrid", "--format", "json"))
            ),
        },
    }
    shutil.rmtree(PLACE / "scratch")
    write_json(PLACE / "facts.json", facts)
    version = release.run("npuc", "--version").split()[-1]
    git = ["git", "-C", release.checkout, "rev-parse", "--short=7", "HEAD"]
    commit = subprocess.check_output(git, text=True).strip()
    with tarfile.open(HERE / f"npuc-{version}-{commit}.tar.xz", "x:xz") as archive:
        for path in sorted(PLACE.iterdir()):
            archive.add(path, path.name, filter=anonymous)


if __name__ == "__main__":
    PLACE.mkdir()
    try:
        record(Release(sys.argv[1]))
    finally:
        shutil.rmtree(PLACE)

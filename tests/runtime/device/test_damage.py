"""Under the address sanitizer, the runner answers damage with an error and never with a crash."""

import json
import os
import random
import shutil
import subprocess

import pytest

from npuc.runtime.device.build import build_runner
from npuc.targets.cpu import folder as cpu_folder
from npuc.targets.htp.library import find_libraries
from npuc.tools.running.model import Model
from tests.targets.cpu import cases
from tests.targets.cpu.native import LIMITS, SANITIZED

PROMPT = list(b"a rose is a rose is a")
REQUEST = json.dumps({"prompt": PROMPT, "max_tokens": 4, "drafter": "retrieval"})
KINDS = ["hybrid", pytest.param("cpu", marks=pytest.mark.extended)]


class Copy:
    def __init__(self, bundle, folder):
        self.bundle, self.runner = bundle, build_runner(SANITIZED)
        self.folder = shutil.copytree(bundle.path, folder)
        self.manifest = self.folder / "manifest.json"

    def run(self, request=REQUEST):
        """Its last line, once it is known to have ended in good order."""
        done = subprocess.run(
            [self.runner, self.folder],
            input=request,
            capture_output=True,
            text=True,
            errors="replace",
            env=os.environ | LIMITS | {"LD_LIBRARY_PATH": str(find_libraries())},
        )
        self.lines = done.stdout.splitlines()
        # An allocation past LIMITS fails with a warning, and the library then reports it.
        assert "Sanitizer" not in done.stderr.replace("Sanitizer failed to allocate", "")
        assert "runtime error" not in done.stderr
        assert done.returncode == (2 if self.lines[-1].startswith("error ") else 0), done.stderr
        return self.lines[-1]


@pytest.fixture(params=KINDS)
def copy(request, bundles, tmp_path):
    return Copy(bundles(request.param), tmp_path / "bundle")


def test_a_whole_bundle_runs_clean(copy):
    assert copy.run() == "done"
    tokens = [int(line.split()[1]) for line in copy.lines if line.startswith("token ")]
    with Model(copy.bundle, "emulator") as python:
        assert tokens == python.generate(PROMPT, max_tokens=4).tokens


def test_damaged_weights_are_named(copy):
    name = next(iter(copy.bundle.manifest.binaries), "cpu/weights.pack")
    whole = (copy.folder / name).read_bytes()
    for contents, cause in [
        (whole[:-1] + bytes([whole[-1] ^ 1]), "does not match its checksum"),
        (bytes(8) + whole[8:-8] + b"12345678", "does not match its checksum"),
        (whole[:1000], "has 1000 bytes"),
        (b"", "has 0 bytes"),
    ]:
        (copy.folder / name).write_bytes(contents)
        assert copy.run().startswith(f"error damaged {name} {cause}")
    (copy.folder / name).unlink()
    assert f"{name} is missing" in copy.run()


def test_a_manifest_that_is_not_json_is_refused(copy):
    text = copy.manifest.read_bytes().rstrip()
    cuts = [text[:end] for end in random.Random(0).sample(range(len(text)), 12)]
    for contents in [*cuts, b"", b"[" * 10**5, b'{"a": "\\u12', b"\xff\xfe{}", b"[]", text + b"}"]:
        copy.manifest.write_bytes(contents)
        assert copy.run().startswith("error damaged manifest.json")


def test_a_manifest_is_held_to_its_checksum_however_it_is_spaced(copy):
    text = copy.manifest.read_text()
    copy.manifest.write_text(json.dumps(json.loads(text), indent="\t"), newline="\r\n")
    assert copy.run() == "done"
    copy.manifest.write_text(text.replace('"npuc_version": "', '"npuc_version": "1'))
    assert copy.run() == "error damaged manifest.json does not match its checksum"


def places_in(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value)
    for key, child in children:
        yield (*path, key)
        if isinstance(child, dict | list):
            yield from places_in(child, (*path, key))


def damaged(text, seed):
    """The manifest with one value changed or removed. Each sort of field is as likely."""
    document, chance = json.loads(text), random.Random(seed)
    del document["checksum"]  # or else no change would get past it
    by_sort = {}
    for place in places_in({key: document[key] for key in document.keys() - {"files", "reports"}}):
        sort = (place[0], *(key for key in place[2:] if isinstance(key, str)))
        by_sort.setdefault(sort, []).append(place)
    *path, last = chance.choice(by_sort[chance.choice(sorted(by_sort))])
    holder = document
    for key in path:
        holder = holder[key]
    value = holder[last]
    near = [value + 1, value - 1, value * 2, value // 2] * 3 if type(value) is int else []
    others = (
        ["int8", "float16", "mask", "wanted", "cpu", "npu", "verify"] if type(value) is str else []
    )
    holder[last] = chance.choice([*near, *others, 0, -1, 2**24, 2**31, 1e300, "", None, [], {}])
    if chance.random() < 0.15:
        del holder[last]
    return json.dumps(document)


@pytest.mark.extended
def test_no_change_to_the_manifest_crashes_it(copy):
    text, count = copy.manifest.read_text(), 30 if copy.bundle.manifest.binaries else 300
    ends = []
    for seed in range(int(os.environ.get("NPUC_TEST_DAMAGES", count))):
        copy.manifest.write_text(damaged(text, seed))
        ends.append(copy.run())
    assert sum(end.startswith("error damaged") for end in ends) > len(ends) // 2


def test_a_bad_request_is_refused(copy):
    for request, cause in [
        ("hello", "is not JSON"),
        ("{}", "the prompt is empty"),
        ('{"prompt": [288]}', "outside the model's vocabulary of 288"),
        (json.dumps({"prompt": [1] * 65}), "65 tokens, but the context holds 64"),
        ('{"prompt": [1], "temprature": 1}', "no setting 'temprature'"),
        ('{"prompt": [1], "top_k": 0.5}', "top_k must be a whole number"),
        ('{"entry": "embed", "samples": []}', "no entry 'embed', only generate"),
        ('{"prompt": [1], "top_p": 0}', "top_p must be above 0"),
        ('{"prompt": [1], "drafter": "oracle"}', "'oracle'"),
        ('{"prompt": [1], "drafter": "lookahead", "ngram": 1}', "ngram must be from 2"),
    ]:
        assert (last := copy.run(request)).startswith("error request")
        assert cause in last


@pytest.mark.extended
def test_no_change_to_the_kernel_table_crashes_it(bundles, tmp_path):
    copy, ends = Copy(bundles("cpu"), tmp_path / "bundle"), []
    text = (copy.folder / cpu_folder.TABLE).read_text()
    for seed in range(int(os.environ.get("NPUC_TEST_DAMAGES", 100))):
        table = cases.damaged(json.loads(text), random.Random(seed))
        (copy.folder / cpu_folder.TABLE).write_text(json.dumps(table))
        copy.bundle.manifest.write(copy.folder)
        ends.append(copy.run())
    assert not any("checksum" in end for end in ends)
    assert sum(end.startswith("error damaged") for end in ends) > len(ends) // 2

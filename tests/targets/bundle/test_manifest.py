import json
import random
import re
import tarfile

import pytest

from npuc.ir.diagnostics import InputError
from npuc.targets.bundle.manifest import Bundle, sealed
from tests.compatibility.record import HERE


def opened(folder, text):
    (folder / "manifest.json").write_bytes(text)
    return Bundle.open(folder).manifest


def test_no_changed_digit_or_letter_gets_through(small_bundle, tmp_path):
    text, chance = (small_bundle / "manifest.json").read_bytes(), random.Random(0)
    places = [match.start() for match in re.finditer(rb"\w", text)]
    for place in [*chance.sample(places, 60), *places[-18:], text.index(b'"frequencies"') + 24]:
        changed = bytearray(text)
        changed[place] ^= 1
        with pytest.raises(InputError, match=r"manifest\.json|format version"):
            opened(tmp_path, changed)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_may_be_saved_again_by_an_editor(small_bundle, tmp_path, encoding):
    text = json.dumps(json.loads((small_bundle / "manifest.json").read_bytes()), indent=4)
    saved = text.replace("\n", "\r\n").encode(encoding)
    assert opened(tmp_path, saved) == Bundle.open(small_bundle).manifest


def test_a_later_release_may_add_fields(small_bundle, tmp_path):
    document = json.loads((small_bundle / "manifest.json").read_bytes())
    del document["checksum"]
    later = sealed(json.dumps(document | {"colour": "red"}))
    assert opened(tmp_path, later) == Bundle.open(small_bundle).manifest


def test_a_misspelt_key_is_refused_even_with_no_checksum(tmp_path):
    with tarfile.open(HERE / "npuc-0.1.0.tar.xz") as archive:
        text = archive.extractfile("bundles/npu-prefill/manifest.json").read().decode()
    whole = opened(tmp_path, text.encode())
    # A run reads nothing of the reports, and the files' names are checked as they are read.
    read = {k: v for k, v in json.loads(text).items() if k not in ("reports", "files")}
    keys = set(re.findall(r'"(\w+)":', json.dumps(read))) - {"weight_bytes"}
    assert {"frequencies", "encoding", "functions"} <= keys
    for key in sorted(keys):
        with pytest.raises(InputError, match=r"manifest\.json"):
            opened(tmp_path, text.replace(f'"{key}":', f'"{key}z":').encode())
    assert whole.steps

"""Reading images as a person sees them, and preparing them as the model's processor does."""

import io
import json
import struct
import zlib

import attrs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from npuc.dialects.model.ports import read_input
from npuc.importers.hf.processor import read_tiling
from npuc.importers.media.images import read_image, shown
from npuc.importers.tokenizers.hf import read_tokenizer
from npuc.ir.diagnostics import InputError
from npuc.runtime.images import Processor
from tests.checkpoints import write_json
from tests.importers import processors
from tests.importers.processors import CASES, ours, picture, theirs, write_processor

SEEN = np.uint8([[[255, 0, 0], [255, 255, 255], [0, 0, 0]], [[0, 0, 255]] * 3])
SEEN = SEEN.repeat(16, 0).repeat(16, 1)
GREY = np.asarray(Image.fromarray(SEEN).convert("L"))
SIDES = st.one_of(
    st.integers(1, 80), st.integers(1, 1600), st.integers(1, 100).map(lambda n: 16 * n)
)


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def with_tiling(folder, name, **changes):
    port = CASES[name].port
    write_processor(folder, CASES[name], **changes)
    return attrs.evolve(port, tiling=read_tiling(folder, read_tokenizer(folder), port))


def test_each_way_of_storing_a_picture_looks_the_same():
    image, is_white = Image.fromarray(SEEN), (SEEN == 255).all(axis=2)
    (turned := Image.Exif())[0x0112] = 6
    clear = np.dstack([SEEN * ~is_white[..., None], np.uint8(255 * ~is_white)])
    palette = Image.fromarray(np.uint8([[1, 0, 2], [3] * 3]).repeat(16, 0).repeat(16, 1))
    palette.putpalette([0, 255, 0, 255, 0, 0, 0, 0, 0, 0, 0, 255])
    sources = {
        "turned": saved(image.rotate(90, expand=True), "JPEG", exif=turned, subsampling=0),
        "turned tiff": saved(image.rotate(90, expand=True), "TIFF", exif=turned),
        "clear": saved(Image.fromarray(clear), "PNG"),
        "palette": saved(palette, "GIF", transparency=0),
        "cmyk": saved(image.convert("CMYK"), "JPEG", quality=95),
        "cmyk, wrong profile": saved(image.convert("CMYK"), "TIFF", icc_profile=b"none"),
        "webp": saved(image, "WEBP", lossless=True),
        "array": clear,
        "pillow": image,
    }
    for name, source in sources.items():
        assert np.abs(read_image(source).astype(int) - SEEN).max() <= 3, name
    deep = Image.fromarray(GREY.astype(np.uint16) * 257)
    real = saved(Image.fromarray(GREY / np.float32(255)), "TIFF")
    for source in (GREY, real, *(saved(deep, kind) for kind in ("PNG", "TIFF", "PPM"))):
        assert (read_image(source) == GREY[..., None]).all()


def claiming(width, height):
    """A small PNG whose header says otherwise."""
    file = saved(Image.new("1", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        (claiming(50_000, 50_000), "past npuc's limit"),
        (claiming(10_000, 10_000), "10000 by 10000, which is past"),
        (claiming(1, 1_000_000), "a side"),
        (saved(Image.fromarray(picture(64, 64)), "JPEG")[:900], "truncated"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "no image of a known kind"),
        (b"", "no image of a known kind"),
        ("/no/such.png", "No such file"),
        (np.zeros((4, 4, 3)), "array of float64"),
        (np.zeros((0, 4, 3), np.uint8), "no pixels"),
        (7, "not int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_picture_is_refused(source, complaint):
    with pytest.raises(InputError, match=complaint):
        read_image(source)


@pytest.mark.extended
@pytest.mark.parametrize("name", CASES)
def test_views_and_tokens_are_those_recorded_from_transformers(name, tmp_path):
    process = ours(write_processor(tmp_path, CASES[name]), CASES[name].port)
    recorded = json.loads(processors.RECORDED.read_text())[name]
    for size, expected in zip(processors.SIZES, recorded, strict=True):
        found = processors.summary(*process(picture(*size)))
        assert found[:2] == expected[:2]
        np.testing.assert_allclose(found[2:], expected[2:], atol=tolerance(name))


def tolerance(name):
    """LFM2-VL resizes with torch, which rounds its weights more coarsely than Pillow."""
    return 2.1 * 2 / 255 if name.startswith("lfm2") else 1e-4


@pytest.mark.oracle
@pytest.mark.parametrize("name", CASES)
def test_any_size_is_prepared_as_transformers_does(name, tmp_path):
    case = CASES[name]
    process, reference = ours(write_processor(tmp_path, case), case.port), theirs(tmp_path, case)

    @settings(max_examples=30)
    @given(SIDES, SIDES)
    def check(width, height):
        if name == "qwen3_vl" and max(width, height) > 200 * min(width, height):
            return  # transformers refuses such a shape
        (tokens, rows), expected = process(pixels := picture(width, height)), reference(pixels)
        assert tokens == expected[0]
        assert np.abs(rows - expected[1]).max() <= tolerance(name)

    check()
    if name == "idefics3":
        bounded = process(pixels := picture(300, 200), max_tiles=5)
        expected = reference(pixels, size={"longest_edge": 128})
        assert bounded[0] == expected[0]
        assert np.abs(bounded[1] - expected[1]).max() <= tolerance(name)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl", "lfm2_vl"])
def test_the_library_makes_the_rows_that_calibration_does(name, tmp_path):
    port, pixels = attrs.evolve(with_tiling(tmp_path, name), longest=96), picture(600, 400)
    port = attrs.evolve(port, tiling=attrs.evolve(port.tiling, grids=(), tile=112 * port.is_fixed))
    assert read_input(json.loads(json.dumps(port.fields()))) == port
    (text, [expected]), [view] = shown(port, pixels), Processor(port).views(pixels)
    assert Processor(port).text(pixels) == text
    np.testing.assert_allclose(view.features, expected.features, atol=1e-6)
    assert all((view.place(axis) == expected.place(axis)).all() for axis in "yx")


@pytest.mark.extended
@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "lfm2_vl"])
def test_no_shape_passes_the_bound_on_tiles_or_the_towers_size(name, tmp_path):
    port = with_tiling(tmp_path, name)
    port = attrs.evolve(port, longest=min(port.longest, 1024))

    @given(st.integers(1, 32768), st.integers(1, 2048), st.booleans(), st.integers(1, 12))
    def check(long, short, is_wide, most):
        pixels = np.broadcast_to(0, (short, long, 3) if is_wide else (long, short, 3))
        layout = Processor(port, most).lay_out(pixels)
        assert layout.columns * layout.rows <= most
        assert 0 < layout.width * layout.height <= port.longest * port.patch**2

    check()


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("gemma3", "do_pan_and_scan", True),
        ("gemma3", "image_seq_length", 9),
        ("idefics3", "do_center_crop", True),
        ("idefics3", "do_resize", False),
        ("idefics3", "resample", 0),
        ("idefics3", "image_std", [1, 0, 1]),
        ("qwen3_vl", "merge_size", 4),
        ("qwen3_vl", "image_processor_type", "CLIPImageProcessor"),
    ],
)
def test_a_setting_that_npuc_does_not_follow_is_refused_by_name(name, setting, value, tmp_path):
    with pytest.raises(InputError, match=f"{setting} = "):
        with_tiling(tmp_path, name, **{setting: value})


def test_a_template_that_reads_only_parts_still_gets_a_string(tmp_path):
    template = (
        "{% for m in messages %}{{ m['content'][0]['type'] }}:"
        "{% for part in m['content'] %}{{ part['text'] }}{% endfor %}{% endfor %}"
    )
    (write_processor(tmp_path, CASES["smolvlm"]) / "chat_template.jinja").write_text(template)
    chat = [{"role": "user", "content": "Hi"}, *processors.CHAT]
    assert read_tokenizer(tmp_path).render_chats([chat]) == ["text:Hiimage:\nWhat?"]


def test_settings_within_the_outer_file_come_first(tmp_path):
    port = with_tiling(tmp_path, "lfm2_vl")
    own = {"image_processor_type": "Lfm2VlImageProcessorFast", "tile_size": 256}
    write_json(tmp_path / "processor_config.json", {"image_processor": own})
    assert read_tiling(tmp_path, read_tokenizer(tmp_path), port).tile == 256

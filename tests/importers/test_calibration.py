import attrs
import pytest

from npuc.importers.calibration import calibration_sequences, held_out_sequences
from npuc.importers.checkpoint import open_checkpoint
from npuc.ir.diagnostics import InputError

TEXT = "".join(f"Line {number} of a café's notes.\n" for number in range(4000))


@pytest.fixture(scope="module")
def tokenizer(small_model):
    return open_checkpoint(small_model).tokenizer


def text_of(tokenizer, sequences):
    return "".join(map(tokenizer.decode, sequences))


@pytest.mark.parametrize("has_template", [True, False])
def test_the_built_in_text_fills_the_budget_with_prose_chat_and_code(tokenizer, has_template):
    tokenizer = tokenizer if has_template else attrs.evolve(tokenizer, chat_template=None)
    sequences = calibration_sequences(tokenizer, 1500)
    assert sum(map(len, sequences)) == 1500
    text = text_of(tokenizer, sequences)
    assert all(part in text for part in ("herring", "sourdough", "import heapq"))


def test_the_gate_scores_nothing_that_calibration_saw(tokenizer):
    seen = text_of(tokenizer, calibration_sequences(tokenizer, 10**6))
    lines = text_of(tokenizer, held_out_sequences(tokenizer, 10**6)).splitlines()
    long_lines = [line for line in lines if len(line) > 60]
    assert long_lines
    assert not [line for line in long_lines if line in seen and "assistant" not in line]


def test_a_long_file_is_sampled_from_end_to_end(tokenizer, tmp_path):
    (tmp_path / "notes.txt").write_text(TEXT, encoding="utf-8")
    text = text_of(tokenizer, calibration_sequences(tokenizer, 2048, tmp_path / "notes.txt"))
    assert "Line 0 " in text
    assert "Line 3020 " in text


def test_a_byte_order_mark_and_windows_line_ends_change_nothing(tokenizer, tmp_path):
    (tmp_path / "plain").write_text(TEXT, encoding="utf-8")
    (tmp_path / "windows").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    plain, windows = (
        calibration_sequences(tokenizer, 600, tmp_path / name) for name in ("plain", "windows")
    )
    assert plain == windows


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "too short to calibrate on: 0 tokens"),
        (b"hello", "too short"),
        (TEXT.encode("utf-16"), "not UTF-8"),
        (("plain " * 50).encode("utf-16-le"), "NUL bytes"),
    ],
    ids=["empty", "short", "utf-16", "utf-16 with no mark"],
)
def test_an_unusable_file_is_refused(tokenizer, tmp_path, contents, cause):
    (tmp_path / "text").write_bytes(contents)
    with pytest.raises(InputError, match=cause):
        calibration_sequences(tokenizer, 600, tmp_path / "text")


def test_a_template_that_writes_the_date_gets_the_same_one_every_day(tokenizer):
    dated = attrs.evolve(tokenizer, chat_template="[{{ strftime_now('%d %b %Y %H:%M') }}]")
    for sequences in (calibration_sequences, held_out_sequences):
        assert "[15 Jun 2025 00:00]" in text_of(dated, sequences(dated, 10**6))
    assert "15 Jun 2025" not in dated.render_chats([[]])[0]

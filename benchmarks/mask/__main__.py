"""What libnpuc's mask costs for each token, with a vocabulary the size of Qwen's.

    python -m benchmarks.mask [--tokenizer tokenizer.json] [--keep FOLDER]

The usual vocabulary is SmolLM3's 128,256 tokens, filled up to 151,936 with XLM-RoBERTa's. The model
is as thin as it can be, and never runs: each reply is given. The peer is llguidance's own matcher
in Python, on the same schema. Times are the CPU time of one x86 core, not a phone's.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from llguidance import LLMatcher, LLTokenizer

import npuc
from benchmarks.random_checkpoints import write_random_checkpoint
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.runtime.device.build import build_program
from npuc.targets.cpu.build import Compiler
from npuc.targets.text.unicode import BYTE_SYMBOLS
from npuc.tools.device.app import write_app

SIZE, END = 151_936, "<|im_end|>"
THIN = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 8}
TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>\n<function={{ c.function.name }}>\n"
    "{% for key, value in c.function.arguments | items %}<parameter={{ key }}>\n"
    "{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
STORY = (
    "The ferry left at dawn, and by noon the coast was a grey line behind us. Nobody on deck spoke "
    "of the storm, although the crew had lashed down all that could move. À demain, 再见!"
)


def _record(**properties: Any) -> dict[str, Any]:
    closed = {"required": [*properties], "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


TEXT, COUNT = {"type": "string"}, {"type": "integer", "minimum": 0, "maximum": 9999}
LINE = _record(item=TEXT | {"maxLength": 40}, count=COUNT, price={"type": "number"})
EVENT = _record(
    title=TEXT,
    day=TEXT | {"format": "date"},
    room=TEXT | {"pattern": r"^[A-Z]-\d{3}$"},
    kind={"enum": ["meeting", "lecture", "party"]},
    notes=TEXT | {"maxLength": 300},
)
MEETING = {"title": "Plans", "day": "2025-03-14", "room": "B-204", "kind": "party", "notes": STORY}
ORDER = [{"item": word, "count": len(word), "price": 12.5} for word in STORY.split()[:8]]
CASES = {
    "free text": (_record(story=TEXT), {"story": STORY}),
    "a list of records": ({"type": "array", "items": LINE}, ORDER),
    "formats and lengths": (EVENT, MEETING),
    "any object": ({"type": "object"}, {"event": MEETING, "order": ORDER[:2]}),
}


def _filled_vocabulary() -> str:
    own, other = (
        json.loads(Path(hf_hub_download(model, "tokenizer.json")).read_bytes())
        for model in ("HuggingFaceTB/SmolLM3-3B", "FacebookAI/xlm-roberta-base")
    )
    ids = own["model"]["vocab"]
    ids |= {token["content"]: token["id"] for token in own["added_tokens"]}
    for piece, _ in other["model"]["vocab"][4:]:
        if len(ids) < SIZE:
            spelt = "".join(BYTE_SYMBOLS[byte] for byte in piece.replace("▁", " ").encode())
            ids.setdefault(spelt, len(ids))
    return json.dumps(own)


def _write_app(folder: Path, definition: Path | None) -> None:
    model = write_random_checkpoint(folder / "model", "qwen3-0.6b", 1, **THIN)
    text = definition.read_text("utf-8") if definition else _filled_vocabulary()
    (model / "tokenizer.json").write_text(text, "utf-8")
    settings = {"eos_token": END, "chat_template": TEMPLATE}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    npuc.compile(model, folder / "bundle", mode="cpu", context=512, gate=False)
    write_app([folder / "bundle"], folder / "app")


def _ours(app: Path, kind: str, given: Any, tokens: list[int]) -> list[float]:
    program = build_program(Compiler.of_host(), Path(__file__).with_name("driver.c"), "mask")
    words = [program, app / "bundle", kind, json.dumps(given), *map(str, tokens)]
    libraries = {"LD_LIBRARY_PATH": str(next(app.glob("llguidance/*")))}
    return [*map(float, subprocess.check_output(words, env=os.environ | libraries).split())]


def _peers(vocabulary: LLTokenizer, schema: Any, tokens: list[int]) -> list[float]:
    matcher, times = LLMatcher(vocabulary, LLMatcher.grammar_from_json_schema(schema)), []
    for token in tokens:
        started = time.process_time()
        matcher.compute_bitmask()
        assert matcher.consume_token(token)
        times.append(time.process_time() - started)
    return times


def _measure(folder: Path) -> None:
    tokenizer, question = Tokenizer.load(folder / "bundle"), {"role": "user", "content": "?"}
    vocabulary = LLTokenizer(tokenizer.definition, SIZE, sorted(tokenizer.stop_tokens))
    print("| reply | tokens | mean ms | median | worst | the peer's mean | to start, ms |")
    print("|---|---|---|---|---|---|---|")

    def row(name: str, kind: str, given: Any, tokens: list[int]) -> float:
        first, start, *times = 1e3 * np.array(_ours(folder / "app", kind, given, tokens))
        peer = f"{1e3 * np.mean(_peers(vocabulary, given, tokens)):.2f}" if kind == "schema" else ""
        figures = " | ".join(f"{how(times):.2f}" for how in (np.mean, np.median, np.max))
        print(f"| {name} | {len(tokens)} | {figures} | {peer} | {start:.1f} |")
        return float(first - start)

    for name, (schema, value) in CASES.items():
        text = json.dumps(value, ensure_ascii=False)
        row(name, "schema", schema, tokenizer.encode(text, add_special_tokens=False))
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "plan"}}]}
    call["tool_calls"][0]["function"]["arguments"] = MEETING
    turn = tokenizer.render_chats([[question, call]], reply=False)[0].split("assistant\n")[1]
    tokens = tokenizer.encode(turn, add_special_tokens=False)
    loading = row(
        "a call in XML-like tags", "tools", [{"name": "plan", "parameters": EVENT}], tokens
    )
    print(f"\nA model's first constrained reply takes {loading:.0f} ms more, to load its tokens.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", type=Path, help=f"a tokenizer.json that has {END}")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the model for the next run")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        if not (folder / "app").exists():
            _write_app(folder, args.tokenizer)
        _measure(folder)


if __name__ == "__main__":
    main()

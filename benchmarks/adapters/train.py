"""Trains an adapter for each task with PEFT, and scores PEFT's own float merge.

    python -m benchmarks.adapters.train DIR

It needs torch, transformers and peft, and takes about two CPU minutes a task.
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.adapters.tasks import Item, chat, items

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, RATE = 8, 1e-3
SETTINGS: dict[str, dict[str, Any]] = {
    "dates": {"r": 16, "lora_alpha": 32},
    "orders": {"r": 8, "lora_alpha": 8, "use_rslora": True, "rank_pattern": {"k_proj": 4}},
}


def encoded(tokenizer: Any, item: Item) -> tuple[list[int], list[int]]:
    text = tokenizer.apply_chat_template(chat(item[0]), add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text), [*tokenizer.encode(item[1]), tokenizer.eos_token_id]


def answer_logits(model: Any, batch: Sequence[tuple[list[int], list[int]]]) -> list[torch.Tensor]:
    texts = [torch.tensor(prompt + answer[:-1]) for prompt, answer in batch]
    hidden = model.model(torch.nn.utils.rnn.pad_sequence(texts, True)).last_hidden_state
    rows = [x[len(p) - 1 :][: len(a)] for x, (p, a) in zip(hidden, batch, strict=True)]
    return [*model.lm_head(torch.cat(rows)).split([*map(len, rows)])]


def train(task: str, folder: Path) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(target_modules="all-linear", **SETTINGS[task]))
    trained, held_out = ([encoded(tokenizer, item) for item in part] for part in items(task))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], RATE)
    steps = len(trained) // BATCH
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, steps)
    for step in range(steps):
        batch = trained[step * BATCH :][:BATCH]
        wanted = torch.tensor([token for _, answer in batch for token in answer])
        loss = torch.nn.functional.cross_entropy(torch.cat(answer_logits(base, batch)), wanted)
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        print(f"\r{task}: step {step + 1} of {steps}, loss {loss.item():.3f}", end="", flush=True)
    model.save_pretrained(str(folder))

    merged, scored = model.merge_and_unload(), []
    with torch.no_grad():
        for first in range(0, len(held_out), 4 * BATCH):
            batch = held_out[first:][: 4 * BATCH]
            for logits, (prompt, answer) in zip(answer_logits(merged, batch), batch, strict=True):
                is_right = logits.argmax(1).tolist() == answer
                scored.append({"prompt": prompt, "answer": answer, "is_right": is_right})
    (folder / "held_out.json").write_text(json.dumps(scored))
    print(f"; {sum(each['is_right'] for each in scored)} of {len(scored)} right")


if __name__ == "__main__":
    for name in SETTINGS:
        train(name, Path(sys.argv[1], name))

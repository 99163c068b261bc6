"""A program that uses all of the first release's API: `python program.py MODEL FOLDER PROMPT`."""

import json
import sys
from pathlib import Path

import npuc
from npuc.plugin import Draft, Drafter, import_model, parse_module, print_module, run_pipeline


class Repeater(Drafter):
    name = "repeater"

    def draft(self, text, rows):
        draft = Draft([text[-1]])
        draft.add(text[-1])
        return draft.first(rows)


def main(checkpoint, folder, prompt):
    options = {"soc": "SM8650", "context": 48, "chunk": 8, "extra_graphs": False}
    bundle = npuc.compile(checkpoint, Path(folder) / "bundle", verify_rows=4, **options)
    greedy = {"raw": True, "temperature": 0, "max_tokens": 5}
    with npuc.load(bundle.path, on="twin", threads=1) as model:
        reply = model.generate(prompt, speculate="none", **greedy)
        results = {
            "context": model.context,
            "reply": [reply.text, reply.tokens, reply.steps, reply.stop],
            "pieces": "".join(model.stream(prompt, **greedy)),
            "ids": list(model.stream(list(prompt.encode()), **greedy).stream_tokens()),
            "drafted": model.stream(prompt, speculate=Repeater(), **greedy).finish().tokens,
            "chat": model.generate([{"role": "user", "content": "Hi"}], max_tokens=1).stop,
        }
        try:
            model.generate(prompt, temperature=-1, top_k=2, top_p=0.5, seed=1)
        except npuc.InputError as error:
            results["error"] = isinstance(error, npuc.NpucError)
    scored = npuc.evaluate(bundle.path, prompt * 2, window=8, reference=checkpoint)
    results["scored"] = [scored.tokens, scored.window, scored.kl < 0.05, scored.perplexity > 1]
    explained = npuc.explain(checkpoint, "SM8650", offline=True)
    results["explained"] = [explained.ok, len(explained.diagnostics)]
    module = import_model(checkpoint)
    run_pipeline(module, "decompose-rmsnorm")
    results["norms"] = print_module(parse_module(print_module(module))).count("llm.rms_norm")
    return results


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))

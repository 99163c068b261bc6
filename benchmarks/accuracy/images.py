"""How far a bundle is from transformers, over its answers about 20 pictures from scikit-image.

    python -m benchmarks.accuracy.images HuggingFaceTB/SmolVLM-256M-Instruct BUNDLE... --work FOLDER

transformers answers each question greedily, in float32. The bundle reads the prompt, and then
decodes the same answer a token at a time. A tile is slow on a host, so most pictures are bounded
to one. The folder keeps transformers' tokens and logits for the next run.
"""

import argparse
import importlib.util
import itertools
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import attrs
import numpy as np

from npuc.dialects.model import ports
from npuc.importers.media import images
from npuc.ir.arrays import Array
from npuc.runtime.executors import open_npu
from npuc.runtime.images import Processor
from npuc.runtime.planning import cheapest
from npuc.runtime.scoring import Score
from npuc.runtime.stepper import Stepper
from npuc.targets.bundle.manifest import Bundle
from npuc.tools.diff.visits import Visit, as_prompt, run_visits
from npuc.tools.running.prompts import load_tokenizer

_FILES = """astronaut.png brick.png camera.png cell.png chelsea.png chessboard_RGB.png
clock_motion.png coffee.png coins.png color.png grass.png horse.png hubble_deep_field.jpg ihc.png
moon.png motorcycle_left.png page.png retina.jpg rocket.jpg text.png"""
_QUESTIONS = (
    "Describe this image in detail.",
    "What can you see here, and what colours does it have?",
    "Can you tell me what this picture shows, and where it may have been taken?",
)
_TILES_A_SIDE = {"motorcycle_left.png": 2, "page.png": 2}
_LONGEST_ANSWER = 32


@attrs.frozen
class Case:
    file: Path
    question: str

    @property
    def chat(self) -> list[dict[str, object]]:
        parts = [{"type": "image"}, {"type": "text", "text": self.question}]
        return [{"role": "user", "content": parts}]

    @property
    def side(self) -> int:
        return _TILES_A_SIDE.get(self.file.name, 1)


def cases() -> list[Case]:
    if not ((package := importlib.util.find_spec("skimage")) and package.origin):
        raise SystemExit("the pictures come with scikit-image: pip install scikit-image")
    files = (Path(package.origin).parent / "data" / name for name in _FILES.split())
    return [*map(Case, files, itertools.cycle(_QUESTIONS))]


def by_transformers(name: str, wanted: list[Case]) -> Iterator[dict[str, Array]]:
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model = AutoModelForImageTextToText.from_pretrained(name, dtype="float32")
    processor = AutoProcessor.from_pretrained(name, backend="pil")
    tile = processor.image_processor.max_image_size["longest_edge"]
    for case in wanted:
        inputs = processor(
            text=processor.apply_chat_template(case.chat, add_generation_prompt=True),
            images=[images.read_image(case.file)],
            size={"longest_edge": case.side * tile},
            return_tensors="pt",
        )
        kept = {"output_logits": True, "return_dict_in_generate": True}
        reply = model.generate(**inputs, do_sample=False, max_new_tokens=_LONGEST_ANSWER, **kept)
        yield {"tokens": reply.sequences[0].numpy(), "logits": np.concatenate(reply.logits)}


def answer_logits(bundle: Bundle, stepper: Stepper, case: Case, tokens: list[int]) -> Array:
    """`tokens` are transformers' prompt, and then its answer."""
    manifest, tokenizer = bundle.manifest, load_tokenizer(bundle)
    port, generate = images.port_in(manifest.entries), manifest.entry_giving(ports.Logits)
    if not (port and port.tiling and generate and tokenizer):
        raise SystemExit(f"{bundle.path} takes no images")
    processor, pixels = Processor(port, case.side**2), images.read_image(case.file)
    asked = tokenizer.encode_chat(case.chat, images=[processor.text(pixels)], mark=port.tiling.mark)
    if asked != tokens[: len(asked)]:
        raise SystemExit(f"the prompt for {case.file.name} is not transformers'")
    views = [(view, stepper.see(view)) for view in processor.views(pixels)]
    text = generate.showing(port, tokens[:-1], views)
    visits = as_prompt(stepper.programs, text.run(slice(len(asked))))
    for at in range(len(asked), len(text.tokens)):
        visits.append(Visit(cheapest(stepper.programs, at, 1) or stepper.programs[0], at, 1))
    return np.concatenate([x for _, x in run_visits(stepper, visits, text)])[len(asked) - 1 :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("bundles", type=Path, nargs="*")
    parser.add_argument("--work", type=Path, required=True)
    args = parser.parse_args()
    (folder := args.work / Path(args.model).name).mkdir(parents=True, exist_ok=True)
    kept = {case: folder / f"{case.file.stem}.npz" for case in cases()}
    missing = [case for case, file in kept.items() if not file.exists()]
    for case, found in zip(missing, by_transformers(args.model, missing), strict=False):
        np.savez(kept[case], **found)
    print("| bundle | KL | worst picture's | same top token | tokens | CPU seconds |")
    print("|---|---|---|---|---|---|")
    for path in args.bundles:
        bundle, started, whole, each = Bundle.open(path), time.process_time(), Score(), []
        with ExitStack() as stack:
            stepper = stack.enter_context(Stepper(bundle, open_npu(bundle, "twin", stack), 1))
            for case, file in kept.items():
                tokens, exact = (np.load(file)[key] for key in ("tokens", "logits"))
                found = answer_logits(bundle, stepper, case, tokens.tolist())
                for score in (whole, own := Score()):
                    score.add(found, exact, tokens[-len(exact) :])
                each.append(own.kl)
        figures = f"{whole.kl:.4f} | {max(each):.4f} | {whole.top1:.1%} | {whole.tokens}"
        print(f"| {path.name} | {figures} | {time.process_time() - started:.0f} |", flush=True)


if __name__ == "__main__":
    main()

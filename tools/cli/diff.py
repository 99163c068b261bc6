"""Compare two of float, twin and emulator on a prompt, and name the first op that departs."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from npuc.dialects.model import ports
from npuc.importers.media import audio, images
from npuc.importers.media.samples import Showing, held_out_showing
from npuc.ir import registry
from npuc.ir.diagnostics import InputError
from npuc.targets.bundle.manifest import Bundle, is_bundle
from npuc.tools.cli.support.arguments import add_flags, add_format, given_flags, print_json
from npuc.tools.compiling.compile import ALL_OPTIONS
from npuc.tools.diff.compare import SIDES, compare, entry_to_compare
from npuc.tools.diff.findings import Comparison
from npuc.tools.diff.page import write_page
from npuc.tools.gate.floats import TextSupply
from npuc.tools.gate.whole_floats import HeldOutTexts
from npuc.tools.running.hearing import audio_port
from npuc.tools.running.model import bundle_for
from npuc.tools.running.prompts import encode_prompt, load_tokenizer
from npuc.tools.running.settings import Settings

_USUAL_TOKENS = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="DIR|MODEL", help="a bundle, or a model to compile ungated"
    )
    parser.add_argument("--prompt", metavar="TEXT", help="by default, the start of the gate's text")
    about = "for a model of speech, whose first window it hears; by default, a held-out recording"
    parser.add_argument("--audio", type=Path, metavar="FILE", help=about)
    about = "for a model that sees, which takes it whole; with no --prompt, a held-out drawing"
    parser.add_argument("--image", type=Path, metavar="FILE", help=about)
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    parser.add_argument(
        "--between",
        nargs=2,
        choices=SIDES,
        default=SIDES[:2],
        metavar="SIDE",
        help=f"two of {', '.join(SIDES)} (default: float twin)",
    )
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("diff.html"), help="the page (default diff.html)"
    )
    add_format(parser)
    add_flags(
        parser,
        ALL_OPTIONS,
        "compiling a MODEL",
        skip=("gate", "max_kl", "gate_tokens", "emulator_check"),
    )


def run(args: argparse.Namespace) -> int:
    if args.output.is_dir() or not args.output.parent.is_dir():
        raise InputError(f"cannot write {args.output}", help="name a file in a folder that exists")
    options = given_flags(args, ALL_OPTIONS)
    plugins = options.pop("load", ())
    if not is_bundle(Path(args.model).expanduser()):
        options |= {"gate": False, "load": plugins}
    bundle = bundle_for(args.model, "twin", options)
    see = next((entry for entry in bundle.manifest.entries if entry.gives_rows), None)
    if args.image or (see and args.prompt is None):
        text, given = _with_image(bundle, see, args.image, args.prompt)
    else:
        text, given = _text(bundle, args.prompt, args.raw), _sources(bundle, args.audio)
    with registry.loaded(map(Path, plugins)):  # the model in floats may hold their ops
        comparison = compare(bundle, text, args.between, given=given)
    write_page(comparison, args.model, args.output)
    if args.format == "json":
        print_json({"page": str(args.output), **comparison.to_json()})
    else:
        print(*_lines(comparison), f"page: {args.output}", sep="\n")
    return int(comparison.diverges)


def _with_image(
    bundle: Bundle, see: ports.Entry | None, file: Path | None, prompt: str | None
) -> tuple[ports.Text, dict[ports.Entry, ports.Text]]:
    if not (see and (port := see.port(ports.Pixels)) and (tokenizer := load_tokenizer(bundle))):
        raise InputError(f"the bundle {bundle.path} takes no images", help="leave out --image")
    showing = held_out_showing(port, -1)
    if file:
        showing = Showing.of(port, images.read_image(file), *filter(None, [prompt]))
    return ports.Text(showing.tokens(tokenizer, bundle.manifest.context)), {see: showing.views[0]}


def _sources(bundle: Bundle, sound: Path | None) -> dict[ports.Entry, ports.Text]:
    """For the entries that give state."""
    writers = [entry for entry in bundle.manifest.entries if entry.gives_state]
    if sound:
        window = audio.window_of(audio_port(bundle.manifest), audio.read_audio(sound))
        return dict.fromkeys(writers, window)
    supplies = {entry: HeldOutTexts(load_tokenizer(bundle), entry) for entry in writers}
    return {e: s.take(_USUAL_TOKENS, e.first.longest or 1)[-1] for e, s in supplies.items()}


def _text(bundle: Bundle, prompt: str | None, raw: bool) -> ports.Text:
    """A reranker takes the prompt as both its query and its document."""
    entry, tokenizer, manifest = entry_to_compare(bundle), load_tokenizer(bundle), bundle.manifest
    count = min(_USUAL_TOKENS, manifest.context)
    if prompt is None and (known := audio.replies(manifest.entries, tokenizer, held_out=True)):
        return ports.Text(known[-1][0][:count])
    if prompt is None and entry.generates:
        return ports.Text(TextSupply(tokenizer, manifest.vocabulary).take(count))
    if prompt is None:
        return HeldOutTexts(tokenizer, entry).take(2 * count, count)[-1]
    if entry.generates or tokenizer is None:
        encoded = encode_prompt(prompt, tokenizer, Settings(raw=raw), manifest.context)
        return ports.Text(encoded.tokens)
    parts = [tokenizer.encode(prompt, add_special_tokens=False)] * (
        1 + bool(entry.port(ports.Score))
    )
    return ports.Text(*tokenizer.frame(len(parts)).filled(parts))


def _lines(comparison: Comparison) -> Iterator[str]:
    first, second = comparison.sides
    yield (
        f"{first} and {second} {'diverge' if comparison.diverges else 'agree'} over "
        f"{comparison.tokens} tokens: {comparison.outcome}, {len(comparison.findings)} ops compared"
    )
    if departures := comparison.departures:
        yield f"first to depart in isolation, of {len(departures)}:\n  {departures[0].describe()}"
    else:
        yield "no op departs in isolation; the noisiest are:"
        yield from (f"  {each.describe()}" for each in comparison.noisiest(3))
    if lost := comparison.first_accumulated:
        yield f"first to depart accumulated:\n  {lost.describe()}"

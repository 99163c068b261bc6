"""Generating text from a bundle."""

from __future__ import annotations

import numbers
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from types import UnionType
from typing import TYPE_CHECKING, Any, Self, get_args, get_type_hints

import attrs

from npuc.dialects.step.lookahead import LookaheadShape
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir.diagnostics import InputError, unknown_name
from npuc.passes.flags import flag_name
from npuc.runtime.decoding import Decoder, Record, check_prompt
from npuc.runtime.device import DEVICES
from npuc.runtime.drafters.drafter import Drafter
from npuc.runtime.drafters.lookahead import Lookahead
from npuc.runtime.drafters.retrieval import Retrieval
from npuc.runtime.executors import NPU_EXECUTORS, open_executors
from npuc.runtime.sampling import Sampler, Sampling
from npuc.runtime.stepper import Stepper
from npuc.targets.bundle.manifest import Bundle, bundles_within, is_bundle
from npuc.targets.htp.socs import find_soc
from npuc.tools.running.prompts import encode_prompt, load_tokenizer

if TYPE_CHECKING:
    from npuc.runtime.device.places import DeviceDecoder

DEFAULT_MAX_TOKENS = 256
Message = Mapping[str, str]


@attrs.frozen(kw_only=True)
class Settings:
    """How to generate. docs/guides/running.md describes each."""

    max_tokens: int = DEFAULT_MAX_TOKENS
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    raw: bool = False
    speculate: str | Drafter | None = None
    ngram: int | None = None
    window: int | None = None
    gcap: int | None = None

    def __attrs_post_init__(self) -> None:
        if self.max_tokens < 0:
            raise InputError(f"--max-tokens must be 0 or more, not {self.max_tokens}")
        self.sampling()

    @staticmethod
    def of(given: Mapping[str, Any]) -> Settings:
        """From a caller's keywords, which may be anything."""
        kinds = get_type_hints(Settings)
        for name, value in given.items():
            if name not in kinds:
                raise unknown_name("setting", name, kinds)
            if not _can_be(value, kinds[name]):
                raise InputError(f"the setting {name} cannot be {value!r}")
        return Settings(**given)

    def sampling(self) -> Sampling:
        return Sampling(
            temperature=self.temperature, top_k=self.top_k, top_p=self.top_p, seed=self.seed
        )


def _can_be(value: object, kind: Any) -> bool:
    if isinstance(kind, UnionType):
        return any(_can_be(value, each) for each in get_args(kind))
    # NumPy's numbers will do, and 0 or 1 for a truth value.
    wider = {int: numbers.Integral, float: numbers.Real, bool: object}
    return not isinstance(kind, type) or isinstance(value, wider.get(kind, kind))


class Reply:
    """A generation under way. Iterate over it for text, or over `stream_tokens()` for ids."""

    def __init__(
        self,
        tokens: Iterator[int],
        record: Record,
        tokenizer: Tokenizer | None,
        after: Sequence[int],
    ) -> None:
        self._source = tokens
        self._stream = tokenizer.stream(after) if tokenizer else None
        self.record, self._text, self._seen = record, "", 0

    def __iter__(self) -> Iterator[str]:
        shown = len(self._text)
        for _ in self.stream_tokens():
            if len(self._text) > shown:
                yield self._text[shown:]
                shown = len(self._text)
        if len(self._text) > shown:
            yield self._text[shown:]

    def stream_tokens(self) -> Iterator[int]:
        for token in self._source:
            self._seen += 1
            is_stop = self.record.stop == "stop_token" and self._seen == len(self.record.tokens)
            if self._stream and not is_stop:
                self._text += self._stream.push(token)
            yield token
        if self._stream:
            self._text, self._stream = self._text + self._stream.finish(), None

    def finish(self) -> Self:
        """Generate the rest."""
        for _ in self.stream_tokens():
            pass
        return self

    @property
    def text(self) -> str:
        """The text so far."""
        return self._text

    @property
    def tokens(self) -> list[int]:
        """The ids so far, with the stop token if one came."""
        return self.record.tokens[: self._seen]

    @property
    def stop(self) -> str | None:
        """Why it ended: "stop_token", "max_tokens" or "context"."""
        return self.record.stop

    @property
    def steps(self) -> int:
        """The decode and verify steps so far."""
        return len(self.record.step_rows)


class Model:
    """A loaded bundle, with one KV cache. What a prompt shares with the last is not run again."""

    def __init__(
        self,
        bundle: Bundle,
        on: str = "twin",
        threads: int | None = None,
        serial: str | None = None,
        native: bool = False,
    ) -> None:
        """With `native`, the runner of devices drives the emulator too."""
        started = time.perf_counter()
        self.bundle, self.tokenizer = bundle, load_tokenizer(bundle)
        with ExitStack() as stack:
            self._decoder: Decoder | DeviceDecoder
            if native or serial or on in DEVICES:
                from npuc.runtime.device.places import open_decoder

                self._decoder = stack.enter_context(open_decoder(bundle, on, threads, serial))
            else:
                executors = open_executors(bundle, on, threads, stack)
                self._decoder = Decoder(Stepper(bundle.manifest, executors))
            self._resources = stack.pop_all()
        self._active: Generator[int, None, None] | None = None
        self._opening_seconds = time.perf_counter() - started

    @property
    def load_seconds(self) -> float:
        """On a device, what the device took: building and pushing are left out."""
        decoder = self._decoder
        return self._opening_seconds if isinstance(decoder, Decoder) else decoder.load_seconds

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._resources.close()

    @property
    def context(self) -> int:
        return self.bundle.manifest.context

    def stream(self, prompt: str | Sequence[Message] | Sequence[int], **settings: Any) -> Reply:
        """Start a reply to text, chat messages or token ids. It ends any reply still under way."""
        chosen = Settings.of(settings)
        tokens, is_chat = encode_prompt(prompt, self.tokenizer, chosen.raw)
        check_prompt(tokens, self.context, self.bundle.manifest.vocabulary)
        if self._active:
            self._active.close()
        record = Record()
        self._active = self._decoder.generate(
            tokens,
            record,
            max_tokens=chosen.max_tokens,
            sample=Sampler(chosen.sampling()),
            stop_tokens=self.tokenizer.stop_tokens if self.tokenizer else (),
            drafter=choose_drafter(self.bundle, chosen),
        )
        return Reply(self._active, record, self.tokenizer, () if is_chat else tokens)

    def generate(self, prompt: str | Sequence[Message] | Sequence[int], **settings: Any) -> Reply:
        """A whole reply."""
        return self.stream(prompt, **settings).finish()


def load(
    model: str | Path,
    *,
    on: str = "twin",
    threads: int | None = None,
    serial: str | None = None,
    **options: Any,
) -> Model:
    """Load a bundle, or a model that is compiled with `options` unless the cache has it."""
    return Model(bundle_for(model, on, options, serial=serial), on, threads, serial)


def bundle_for(
    model: str | Path,
    on: str,
    options: Mapping[str, Any],
    drafts: bool = False,
    serial: str | None = None,
) -> Bundle:
    path = choose_bundle(Path(model).expanduser(), on, serial, options.get("soc"))
    if not is_bundle(path):
        from npuc.tools.compiling.compile import Request, compile_cached

        if on == "adb" and not options.get("soc") and options.get("mode") != "cpu":
            from npuc.runtime.device.places import phone_soc

            options = {**options, "soc": phone_soc(serial)}
        return compile_cached(
            model, Request.from_flags(**_host_defaults(on, drafts) | dict(options))
        )
    bundle = Bundle.open(path)
    for name, value in options.items():
        if name != "load" and not (name == "soc" and find_soc(value).name == bundle.manifest.soc):
            raise InputError(
                f"{flag_name(name)} is an option of compiling, and {model} is already compiled",
                help="leave it out, or name the model in place of the bundle",
            )
    return bundle


def choose_bundle(path: Path, on: str, serial: str | None, soc: str | None = None) -> Path:
    """Of a folder with a bundle for each SoC, the one for `soc` or the phone. Or else `path`."""
    if not (bundles := bundles_within(path)) or (path / "config.json").exists():
        return path
    if soc is None and on == "adb":
        from npuc.runtime.device.places import phone_soc

        soc = phone_soc(serial)
    if soc is None:
        return Bundle.open(path).path  # which says to name one
    if (name := find_soc(soc).name) not in bundles:
        raise InputError(
            f"{path} holds bundles for {', '.join(bundles)}, but none for {name}",
            help=f"compile the model with --soc {name} too",
        )
    return bundles[name]


def _host_defaults(on: str, drafts: bool) -> dict[str, Any]:
    """A run on this machine gains nothing from the graphs that make a phone faster."""
    if on not in NPU_EXECUTORS:
        return {}
    return {
        "extra_graphs": False,
        **({"share_weights": False} if on == "emulator" else {}),
        **({"verify_rows": 16} if drafts else {}),
    }


def choose_drafter(bundle: Bundle, settings: Settings) -> Drafter | None:
    manifest = bundle.manifest
    choice = settings.speculate or ("lookahead" if manifest.lookahead else "none")
    given = {"ngram": settings.ngram, "window": settings.window, "gcap": settings.gcap}
    given_shape = {name: value for name, value in given.items() if value is not None}
    if given_shape and choice != "lookahead":
        raise InputError(f"--{next(iter(given_shape))} needs --speculate lookahead")
    if choice == "none":
        return None
    rows = max((step.rows for step in manifest.steps if step.kind == "verify"), default=0)
    if not rows:
        raise InputError(
            f"the bundle {bundle.path} has no step that checks drafts",
            help="compile it with --verify-rows 16, or run it with --speculate none",
        )
    if choice == "lookahead":
        shape = attrs.evolve(manifest.lookahead or LookaheadShape(), **given_shape)
        if shape.rows > rows:
            raise InputError(
                f"lookahead needs {shape} rows, but the bundle's verify step has {rows}",
                help=f"lower them, or compile with --verify-rows {shape.graph_rows}",
            )
        return Lookahead(shape)
    if isinstance(choice, Drafter):
        return choice
    return Retrieval() if choice == "retrieval" else _plugin_drafter(choice)


def _plugin_drafter(name: str) -> Drafter:
    from npuc.ir import registry  # it imports xDSL, which a run otherwise does without

    drafters: dict[str, type[Drafter]] = registry.current().plugins("drafter")
    if name not in drafters:
        raise unknown_name("drafter", name, [*Drafter.built_in_names, *drafters])
    return drafters[name]()

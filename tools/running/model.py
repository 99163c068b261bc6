"""A loaded bundle, which generates text, embeds, reranks or transcribes."""

from __future__ import annotations

import copy
import time
import weakref
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import attrs

from npuc.dialects.model import ports
from npuc.dialects.step.lookahead import NEEDS_TREES, LookaheadShape
from npuc.importers.media.images import Picture, port_in
from npuc.importers.tokenizers.chat import Message
from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir.arrays import Array
from npuc.ir.diagnostics import InputError, unknown_name
from npuc.ir.options import flag_name
from npuc.runtime.decoding import Drafting, Mask, Record, Request, check_prompt
from npuc.runtime.device import DEVICES
from npuc.runtime.drafter import Drafter
from npuc.runtime.executors import NPU_EXECUTORS, open_npu
from npuc.runtime.library import Library
from npuc.targets.bundle.manifest import Bundle, bundles_within, is_bundle
from npuc.targets.modes import mode_in
from npuc.targets.socs import CPU_ONLY, bundle_name
from npuc.tools.adapting.files import file_for
from npuc.tools.assistant.brief import Brief
from npuc.tools.assistant.constraints import Constraints
from npuc.tools.running.hearing import (
    Hearing,
    Sound,
    Transcript,
    audio_port,
    samples_of,
    transcribe,
)
from npuc.tools.running.prompts import Prompt, encode_prompt, load_tokenizer
from npuc.tools.running.reading import Reader, Reading, Text, entry_for
from npuc.tools.running.reply import Reply as Reply
from npuc.tools.running.seeing import user_turn
from npuc.tools.running.settings import Settings

if TYPE_CHECKING:
    from npuc.runtime.device.places import DeviceDecoder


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
        """With `native`, the emulator is driven by the runner, as a device would be."""
        started = time.perf_counter()
        self.bundle, self.tokenizer = bundle, load_tokenizer(bundle)
        self._on_device = bool(native or serial or on in DEVICES)
        runtime: Library | DeviceDecoder
        with ExitStack() as stack:
            if self._on_device:
                from npuc.runtime.device.places import open_decoder

                self._device = stack.enter_context(open_decoder(bundle, on, threads, serial))
                runtime = self._device
            else:
                npu = open_npu(bundle, on, stack, threads)
                draft_npu = open_npu(draft, on, stack, threads) if (draft := bundle.draft) else None
                runtime = Library(bundle, npu, threads, draft_npu)
            self._executors = stack.pop_all()
        self._conversations: weakref.WeakSet[Model] = weakref.WeakSet()
        self._converse(runtime)
        self._opening_seconds = time.perf_counter() - started

    def _converse(self, runtime: Library | DeviceDecoder) -> None:
        """Makes all that a conversation does not share with the others."""
        self._runtime, self._resources = runtime, ExitStack()
        if isinstance(runtime, Library):
            self._resources.enter_context(runtime)
        self._constraints = self._resources.enter_context(closing(Constraints()))
        self._active: Generator[int, None, None] | None = None
        self.reader = Reader(self.bundle.manifest, self.tokenizer, runtime.run)
        self._conversations.add(self)

    def conversation(self) -> Self:
        """Another cache and reply over the same weights. Close it as you would a model.

        Different threads may use different conversations at once. They take turns, step by step.
        """
        if not isinstance(self._runtime, Library):
            remedy = "use the twin or the emulator; an app calls npuc_open_conversation"
            raise InputError("npuc's runner for devices holds one conversation", help=remedy)
        other = copy.copy(self)
        other._converse(self._runtime.conversation())
        return other

    @property
    def load_seconds(self) -> float:
        """On a device, what the device took: building and pushing are left out."""
        return self._device.load_seconds if self._on_device else self._opening_seconds

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._resources.close()
        self._conversations.discard(self)
        if not self._conversations:
            self._executors.close()

    @property
    def context(self) -> int:
        return self.bundle.manifest.context

    @property
    def takes_images(self) -> bool:
        return port_in(self.bundle.manifest.entries) is not None

    def stream(
        self,
        prompt: str | Sequence[Message] | Sequence[int],
        *,
        images: Sequence[Picture] = (),
        **settings: Any,
    ) -> Reply:
        """Start a reply to text, chat messages or token ids. It ends any reply still under way.

        `images` go before a text. A chat has them among its messages' parts.
        """
        entry_for(self.bundle.manifest, ports.Logits)
        chosen = Settings.of(settings)
        encoded = self._encode(prompt, images, chosen)
        if (has_images := bool(encoded.images)) and self._on_device:
            remedy = "use --on twin or --on emulator; an app gives libnpuc the pixels"
            raise InputError("npuc's runner for devices takes no images", help=remedy)
        check_prompt(encoded.tokens, self.context, self.bundle.manifest.vocabulary, has_images)
        request, record = request_for(self.bundle, self.tokenizer, encoded.tokens, chosen), Record()
        if self._active:
            self._active.close()
        request = attrs.evolve(request, images=encoded.images, mask=self._mask(encoded.brief))
        self._active = self._runtime.generate(request, record)
        return Reply(self._active, record, self.tokenizer, encoded, chosen)

    def count_tokens(
        self, prompt: str | Sequence[Message], *, images: Sequence[Picture] = (), **settings: Any
    ) -> int:
        """How many tokens a reply to it would read, even if the context cannot hold them."""
        return len(self._encode(prompt, images, Settings.of(settings)).tokens)

    def _encode(self, prompt: Any, images: Sequence[Picture], settings: Settings) -> Prompt:
        if not isinstance(images, list | tuple):
            raise InputError('images must be a list, as in images=["photo.jpg"]')
        if images and (settings.raw or not isinstance(prompt, str)):
            remedy = 'in a chat, give a message parts like {"type": "image", "image": "photo.jpg"}'
            raise InputError("images= goes with a text for the chat template", help=remedy)
        port = port_in(self.bundle.manifest.entries)
        given = [user_turn(prompt, images)] if images else prompt
        return encode_prompt(given, self.tokenizer, settings, self.context, port)

    def _mask(self, brief: Brief | None) -> Mask | None:
        if not (brief and brief.is_constrained):
            return None
        assert self.tokenizer is not None
        return self._constraints.mask(self.tokenizer, self.bundle.manifest.vocabulary, brief)

    def generate(self, prompt: str | Sequence[Message] | Sequence[int], **settings: Any) -> Reply:
        """A whole reply."""
        return self.stream(prompt, **settings).finish()

    def embed(self, texts: str | Iterable[Text], **settings: Any) -> Array:
        """A row for each text, or one vector for a single string."""
        if isinstance(texts, str):
            return self.embed([texts], **settings).reshape(-1)
        return self.reader.embed(texts, Reading.of(settings)).rows

    def rerank(self, query: str, documents: Iterable[str], **settings: Any) -> Array:
        """A score for each document, in their order. The higher, the better it answers."""
        return self.reader.rerank(query, documents, Reading.of(settings)).rows

    def transcribe(
        self, audio: Sound, *, rate: int | None = None, prompt: str = "", **settings: Any
    ) -> Transcript:
        """What is said in a file, in a file's bytes, or in an array of samples at `rate`.

        That is 16,000 a second by default. `prompt` holds words to expect, such as names.
        """
        audio_port(self.bundle.manifest)
        if not isinstance(self._runtime, Library):
            remedy = "use --on twin or --on emulator; an app calls npuc_transcribe"
            raise InputError("npuc's runner for devices takes no audio", help=remedy)
        hearing = Hearing.of(settings)
        return transcribe(self._runtime, self.tokenizer, samples_of(audio, rate), prompt, hearing)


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
        from npuc.tools.compiling.compile import Request as CompileRequest
        from npuc.tools.compiling.compile import compile_cached

        if on == "adb" and not options.get("soc") and "npu" in mode_in(options).targets:
            from npuc.runtime.device.places import phone_soc

            options = {**options, "soc": phone_soc(serial)}
        return compile_cached(
            model, CompileRequest.from_flags(**_host_defaults(on, drafts) | dict(options))
        )
    bundle = Bundle.open(path)
    for name, value in options.items():
        is_its_own = name == "soc" and bundle_name(value) == (bundle.manifest.soc or CPU_ONLY)
        if name != "load" and not is_its_own:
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

        soc = phone_soc(serial, bundles)
    if soc is None:
        return Bundle.open(path).path  # which says to name one
    if (name := bundle_name(soc)) not in bundles:
        raise InputError(
            f"{path} holds bundles for {', '.join(bundles)}, but none for {name}",
            help=f"compile the model with --soc {name} too",
        )
    return bundles[name]


def _host_defaults(on: str, drafts: bool) -> dict[str, Any]:
    """A run on this machine gains nothing from the work that makes a phone faster."""
    if on not in NPU_EXECUTORS:
        return {}
    return {
        "extra_graphs": False,
        **({"share_weights": False} if on == "emulator" else {"optimization_level": 1}),
        **({"verify_rows": 16} if drafts else {}),
    }


def request_for(
    bundle: Bundle, tokenizer: Tokenizer | None, prompt: Sequence[int], settings: Settings
) -> Request:
    stop_tokens = tokenizer.stop_tokens if tokenizer else ()
    drafter = choose_drafter(bundle, settings)
    return Request(
        prompt,
        settings.max_tokens,
        settings,
        stop_tokens,
        drafter,
        reuse_block=settings.reuse_block,
        max_tiles=settings.max_tiles,
        token_options=settings,
        adapter=None if settings.adapter is None else str(file_for(bundle, settings.adapter)),
        adapter_strength=settings.adapter_strength,
    )


def choose_drafter(bundle: Bundle, settings: Settings) -> Drafting:
    manifest = bundle.manifest
    choice = settings.speculate or ("lookahead" if manifest.lookahead else "default")
    given_shape = settings.given_shape
    if given_shape and choice != "lookahead":
        raise InputError(f"--{next(iter(given_shape))} needs --speculate lookahead")
    if choice in ("none", "default"):
        return None if choice == "none" else "default"
    if choice == "model":
        if bundle.draft is None:
            remedy = "compile it with --draft MODEL, or leave --speculate out"
            raise InputError(f"the bundle {bundle.path} has no draft model", help=remedy)
        return "model"
    verifiers = [step for step in manifest.steps if step.kind == "verify"]
    if not (rows := max((step.rows for step in verifiers), default=0)):
        raise InputError(
            f"the bundle {bundle.path} has no step that checks drafts",
            help="compile it with --verify-rows 16, or run it with --speculate none",
        )
    if choice == "lookahead":
        if any(cache.is_state for cache in manifest.caches):
            raise InputError(NEEDS_TREES, help="use --speculate retrieval")
        shape = attrs.evolve(manifest.lookahead or LookaheadShape(), **given_shape)
        if shape.rows > rows:
            raise InputError(
                f"lookahead needs {shape} rows, but the bundle's verify step has {rows}",
                help=f"lower them, or compile with --verify-rows {shape.graph_rows}",
            )
        return shape
    if isinstance(choice, Drafter):
        return choice
    return "retrieval" if choice == "retrieval" else _plugin_drafter(choice)


def _plugin_drafter(name: str) -> Drafter:
    from npuc.ir import registry  # it imports xDSL, which a run otherwise does without

    drafters: dict[str, type[Drafter]] = registry.current().plugins("drafter")
    if name not in drafters:
        raise unknown_name("drafter", name, [*Drafter.built_in_names, *drafters])
    return drafters[name]()

"""Generating text from a bundle."""

from __future__ import annotations

import functools
import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import attrs

from npuc.dialects.step.lookahead import LookaheadShape
from npuc.importers.tokenizers.chat import Message
from npuc.ir.diagnostics import InputError, unknown_name
from npuc.ir.options import flag_name
from npuc.runtime.decoding import Decoder, Record, check_prompt
from npuc.runtime.device import DEVICES
from npuc.runtime.drafters.drafter import Drafter
from npuc.runtime.drafters.lookahead import Lookahead
from npuc.runtime.drafters.retrieval import Retrieval
from npuc.runtime.executors import NPU_EXECUTORS, open_executors
from npuc.runtime.library import DRAFTERS, LibraryDecoder
from npuc.runtime.sampling import Mask, Sampler
from npuc.runtime.stepper import Stepper
from npuc.targets.bundle.manifest import Bundle, bundles_within, is_bundle
from npuc.targets.htp.socs import find_soc
from npuc.tools.assistant.constraints import Constraints
from npuc.tools.assistant.toolbox import Toolbox
from npuc.tools.running.prompts import encode_prompt, load_tokenizer
from npuc.tools.running.reply import Reply as Reply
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
        native: bool | None = None,
    ) -> None:
        """A bundle that is wholly on the CPU runs in the native library, unless `native` is False.
        If that is True, the runner of devices runs any bundle, and drives the emulator too."""
        started = time.perf_counter()
        self.bundle, self.tokenizer = bundle, load_tokenizer(bundle)
        self._on, self._threads, self._resources = on, threads, ExitStack()
        self._constraints = self._resources.enter_context(closing(Constraints()))
        self._active: Generator[int, None, None] | None = None
        self._on_device = bool(native or serial or on in DEVICES)
        manifest, is_here = bundle.manifest, on in NPU_EXECUTORS and native is None
        self._decoder: Decoder | LibraryDecoder | DeviceDecoder
        if self._on_device:
            from npuc.runtime.device.places import open_decoder

            device = self._resources.enter_context(open_decoder(bundle, on, threads, serial))
            self._decoder = self._device = device
        elif is_here and manifest.steps and not manifest.binaries:
            self._decoder = self._resources.enter_context(closing(LibraryDecoder(bundle, threads)))
        else:
            self._decoder = self._reference
        self._opening_seconds = time.perf_counter() - started

    @functools.cached_property
    def _reference(self) -> Decoder:
        with ExitStack() as stack:
            executors = open_executors(self.bundle, self._on, self._threads, stack)
            decoder = Decoder(Stepper(self.bundle.manifest, executors))
            self._resources.push(stack.pop_all())
        return decoder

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

    @property
    def context(self) -> int:
        return self.bundle.manifest.context

    def stream(self, prompt: str | Sequence[Message] | Sequence[int], **settings: Any) -> Reply:
        """Start a reply to text, chat messages or token ids. It ends any reply still under way."""
        chosen = Settings.of(settings)
        encoded = encode_prompt(prompt, self.tokenizer, chosen, self.context)
        check_prompt(encoded.tokens, self.context, self.bundle.manifest.vocabulary)
        decoder, drafter, record = self._decoder, choose_drafter(self.bundle, chosen), Record()
        if isinstance(decoder, LibraryDecoder) and type(drafter) not in DRAFTERS:
            decoder = self._reference
        if self._active:
            self._active.close()
        sample = Sampler(chosen.sampling(), self._mask(chosen, encoded.toolbox))
        self._active = decoder.generate(
            encoded.tokens,
            record,
            max_tokens=chosen.max_tokens,
            sample=sample,
            stop_tokens=self.tokenizer.stop_tokens if self.tokenizer else (),
            drafter=drafter,
        )
        return Reply(self._active, record, self.tokenizer, encoded, chosen, self._constraints)

    def _mask(self, settings: Settings, toolbox: Toolbox | None) -> Mask | None:
        if not settings.is_constrained:
            return None
        assert self.tokenizer is not None
        vocabulary = self.bundle.manifest.vocabulary
        return self._constraints.mask(self.tokenizer, vocabulary, settings.json_schema, toolbox)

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
    given_shape = settings.given_shape
    if given_shape and choice != "lookahead":
        raise InputError(f"--{next(iter(given_shape))} needs --speculate lookahead")
    if choice == "none":
        return None
    verifiers = [step for step in manifest.steps if step.kind == "verify"]
    if not (rows := max((step.rows for step in verifiers), default=0)):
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
        return Lookahead(shape, has_window=verifiers[-1].target != "cpu")
    if isinstance(choice, Drafter):
        return choice
    return Retrieval() if choice == "retrieval" else _plugin_drafter(choice)


def _plugin_drafter(name: str) -> Drafter:
    from npuc.ir import registry  # it imports xDSL, which a run otherwise does without

    drafters: dict[str, type[Drafter]] = registry.current().plugins("drafter")
    if name not in drafters:
        raise unknown_name("drafter", name, [*Drafter.built_in_names, *drafters])
    return drafters[name]()

"""Compiling: import, a pipeline, and the emitter."""

from __future__ import annotations

import contextvars
import functools
import gc
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Unpack

import attrs
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from npuc.importers.calibration import calibration_sequences
from npuc.importers.checkpoint import Checkpoint, ModelConfig, read_config
from npuc.importers.drafts import generator_of, record_hidden
from npuc.importers.hf.hub import hub_name
from npuc.importers.hf.multimodal import ImageOptions
from npuc.importers.model import InMemory, named_or_traced, open_model, source_name
from npuc.importers.traced import extra, trust
from npuc.ir import cache, eviction, progress, registry, remarks
from npuc.ir.diagnostics import InputError
from npuc.ir.files import locked, read_text
from npuc.ir.options import as_text, option, sort_options
from npuc.ir.pass_manager import run_pipeline
from npuc.ir.pipeline import fingerprint, parse_pipeline, pass_text, pipeline_text, with_plugins
from npuc.ir.text import save_module
from npuc.passes.options import OPTION_CLASSES, CompileOptions
from npuc.passes.pipelines import compile_pipeline
from npuc.runtime.device.build import build_library
from npuc.targets.bundle.binaries import sdk_digest
from npuc.targets.bundle.emitter import begin_bundle
from npuc.targets.bundle.folder import check_destination, replacing_folder
from npuc.targets.bundle.manifest import Bundle, is_bundle
from npuc.targets.bundle.settings import TARGET, Target, read_setting
from npuc.targets.cpu.build import Compiler
from npuc.targets.modes import mode_in
from npuc.targets.socs import CPU_ONLY, bundle_name, find_soc
from npuc.tools.compiling import fallback
from npuc.tools.compiling.drafts import DraftOptions, as_draft, both_plans, report_on_draft
from npuc.tools.compiling.fitting import fitted
from npuc.tools.compiling.jobs import JobOptions, run_jobs
from npuc.tools.compiling.plan import Plan, check_plan, make_plan
from npuc.tools.compiling.staging import content_key, run_cached, run_watched
from npuc.tools.compiling.typed_flags import CompileFlags
from npuc.tools.explain.sketch import check_early
from npuc.tools.gate.gate import GateOptions, run_gate
from npuc.tools.gate.generation import TooCoarseError
from npuc.tools.gate.history import take_history
from npuc.tools.opt.watching import WatchOptions, until

_FAR_OVER = 2  # times the limit, which the next budget would not make up
_HIDDEN_SAMPLES = 2048


@attrs.frozen
class PipelineOptions:
    """Changes to the pipeline that the other options describe."""

    pipeline: str | None = option(
        None, "run these passes instead, or those in @FILE", metavar="TEXT", converter=as_text
    )
    load: tuple[Path, ...] = option(
        (), "take the plugins that this Python file defines", metavar="FILE"
    )
    add_pass: tuple[str, ...] = option((), "add passes where they ask to run", metavar="PIPELINE")
    before: tuple[str, ...] = option((), "add passes before a named one", metavar="PASS=PIPELINE")
    after: tuple[str, ...] = option((), "add passes after a named one", metavar="PASS=PIPELINE")


@attrs.frozen
class SourceOptions(ImageOptions):
    """Changes to the model as it is imported."""

    lora: tuple[Path, ...] = option((), "merge this PEFT adapter into the model", metavar="DIR")
    trust_remote_code: bool = option(False, trust.HELP)


ALL_OPTIONS = (
    SourceOptions,
    *OPTION_CLASSES,
    DraftOptions,
    PipelineOptions,
    GateOptions,
    JobOptions,
)
_UNWATCHED = WatchOptions()


@attrs.frozen
class Request:
    """A compile's options, sorted by what they affect."""

    options: CompileOptions
    edits: PipelineOptions
    gate: GateOptions
    host: JobOptions
    source: SourceOptions = SourceOptions()
    drafting: DraftOptions = DraftOptions()

    @staticmethod
    def from_flags(**flags: Any) -> Request:
        if isinstance(soc := flags.get("soc"), str) and bundle_name(soc) == CPU_ONLY:
            if flags.get("mode") and "npu" in mode_in(flags).targets:
                raise InputError(f"--soc cpu contradicts --mode {flags['mode']}")
            flags |= {"soc": None, "mode": "cpu"}
        own = (PipelineOptions, GateOptions, JobOptions, SourceOptions, DraftOptions)
        given = sort_options(flags, "compile option", *own, *OPTION_CLASSES)
        others: list[Any] = [kind(**each) for kind, each in zip(own, given, strict=False)]
        rest = {name: value for each in given[len(own) :] for name, value in each.items()}
        if rest.get("calibration") is None and (examples := flags.get("examples")):
            rest["calibration"] = examples
        request = Request(options := CompileOptions.from_flags(**rest), *others)
        if request.drafting.named is None:
            return request
        return attrs.evolve(request, options=attrs.evolve(options, has_draft_model=True))

    def with_more_bits(self, steps: int = 1) -> Request | None:
        """With a larger budget, if it has one that the user did not set."""
        if "npu" not in self.options.phases.targets or self.edits.pipeline is not None:
            return None
        if (raised := self.options.quantization.raised(steps)) is None:
            return None
        return attrs.evolve(self, options=attrs.evolve(self.options, quantization=raised))

    def for_model(self, config: ModelConfig | None) -> Request:
        """With the defaults that depend on the model's size."""
        options = fitted(config, self.options, self.host) if config else self.options
        return attrs.evolve(self, options=options)

    def check_fit(self, config: ModelConfig | None, output: Path) -> None:
        """Refuse at once what could not finish. The user's own pipeline cannot be foreseen."""
        self.gate.held_out_examples()
        for target in self.options.targets:
            target.check_host()
        if config and self.edits.pipeline is None:
            check_plan(self.plan(config), self.options, self.host, output)

    def plan(self, config: ModelConfig) -> Plan:
        plan, drafting, draft = make_plan(config, self.options), self.drafting, None
        if self.takes_draft(config) and drafting.named:
            with as_draft():
                draft = config_of(drafting.named)
        elif self.takes_draft(config) and config.declares_head:
            draft = config.prediction_head()
        if draft is None or not draft.entry.generates:
            return plan
        return both_plans(plan, drafting.plan_for(draft, config, self.options, self.host))

    def takes_draft(self, config: ModelConfig | None) -> bool:
        """The user's own pipeline gets only one that is named."""
        is_wanted = self.drafting.named or self.edits.pipeline is None
        return bool(is_wanted) and self.drafting.is_possible(config, self.options)

    def for_draft(self, draft: ModelConfig | None, config: ModelConfig | None) -> Request:
        options = self.drafting.options_for(draft, config, self.options, self.host)
        return Request(options, PipelineOptions(), self.gate, self.host)

    @contextmanager
    def surroundings(self) -> Iterator[None]:
        """Within the block, its plugins are loaded, and a checkpoint's code runs if it says so."""
        # Genie has no way to be given an image's rows.
        text_only = self.source.text_only or self.options.runtime == "genie"
        with (
            registry.loaded(self.edits.load),
            trust.trusting(self.source.trust_remote_code),
            attrs.evolve(self.source, text_only=text_only).applied(),
        ):
            yield

    def passes(self) -> list[ModulePass]:
        """Call it in its `surroundings`."""
        edits = self.edits
        text = compile_pipeline(self.options) if edits.pipeline is None else edits.pipeline
        if text.startswith("@"):
            text = read_text(Path(text[1:]))
        passes = with_plugins(parse_pipeline(text), edits.add_pass, edits.before, edits.after)
        if (
            self.options.soc
            and all(each.name != "set-target" for each in passes)
            and edits.pipeline
        ):
            passes += parse_pipeline(pass_text("set-target", soc=self.options.chip.name))
        return passes


@attrs.frozen
class _Source:
    """An imported model, whose values have not been read yet."""

    module: ModuleOp
    checkpoint: Checkpoint | None
    key: str
    draft: _Source | None = None

    @staticmethod
    def open(model: str | Path | Checkpoint, options: SourceOptions) -> _Source:
        with progress.stage("import"):
            opened = open_model(model, options.lora)
            if isinstance(opened, ModuleOp):
                return _Source(opened, None, content_key(opened))
            module = opened.to_module(source_name(model, opened))
            return _Source(module, opened, content_key(module))

    @property
    def config(self) -> ModelConfig | None:
        return self.checkpoint.config if self.checkpoint else None

    def with_draft(self, requests: Sequence[Request]) -> _Source:
        """A prediction head changes the model too, which must keep its hidden rows."""
        drafting = requests[0].drafting
        with progress.stage("import the draft model"):
            is_taken = all(each.takes_draft(self.config) for each in requests)
            if not is_taken or (opened := drafting.open(self.checkpoint)) is None:
                drafting.refuse_idle()
                return self
            own = drafting.module_of(opened, module := self.module.clone())
        checkpoint = opened if isinstance(opened, Checkpoint) else None
        draft = _Source(own, checkpoint, content_key(own))
        return _Source(module, self.checkpoint, content_key(module), draft)

    def checked_draft(self, requests: Sequence[Request]) -> _Source | None:
        """Ready for its passes. A head is calibrated on what the float model gives it."""
        if (draft := self.draft) is None:
            return None
        if requests[0].drafting.named:
            draft.check(each.for_draft(draft.config, self.config) for each in requests)
            return draft
        assert draft.checkpoint is not None
        cache.unless_passed(draft.checkpoint.check_values, draft.key)
        if (tokenizer := draft.checkpoint.tokenizer) is None:
            return draft
        given = requests[0].options.quantization
        tokens = min(given.calibration_tokens or _HIDDEN_SAMPLES, _HIDDEN_SAMPLES)
        texts = calibration_sequences(tokenizer, tokens, given.calibration)
        record_hidden(module := draft.module.clone(), generator_of(self.module, "the model"), texts)
        return attrs.evolve(draft, module=module, key=content_key(module))

    def run(self, passes: Sequence[ModulePass], watch: WatchOptions) -> ModuleOp:
        if watch == _UNWATCHED:
            return run_cached(self.module.clone(), passes, self.key)
        return run_watched(self.module.clone(), passes, watch)

    def check(self, requests: Iterable[Request]) -> None:
        """Refuse NaN weights, a wrong import and ops that a SoC lacks, before the slow passes."""
        if (checkpoint := self.checkpoint) is None:
            return
        cache.unless_passed(checkpoint.check_values, self.key)
        extra.compare_with_torch(checkpoint)
        for request in requests:
            if request.edits == PipelineOptions() and not registry.current().plugin_passes():
                check = functools.partial(check_early, checkpoint, request.options)
                cache.unless_passed(check, self.key, request.options)


def compile(
    model: str | Path | InMemory,
    output: str | Path,
    *,
    tokenizer: str | Path | None = None,
    **options: Unpack[CompileFlags],
) -> Bundle:
    """Compile a hub name, a checkpoint, a GGUF file or IR into the bundle folder `output`.

    With the extra `torch`, the model may also be one of transformers' in memory. `tokenizer` is
    then the folder or the hub name that has its tokenizer.

    The options are the flags of `npuc compile`, as in `soc="SM8650", context=2048`.
    """
    request = Request.from_flags(**options)
    with eviction.leasing():  # of the weights that a model in memory leaves in the cache
        (bundle,) = compile_all(named_or_traced(model, tokenizer), {Path(output): request})
    return bundle


def requests_for(socs: Sequence[str], output: Path, **flags: Any) -> dict[Path, Request]:
    """One request for each SoC. With several, each gets a folder of its name within `output`."""
    names = sorted(dict.fromkeys(map(bundle_name, socs)), key=lambda name: name == CPU_ONLY)
    if len(names) < 2:
        return {output: Request.from_flags(soc=next(iter(names), None), **flags)}
    if is_bundle(output):
        raise InputError(f"{output} is a bundle, and cannot hold a folder for each SoC")
    for_npu, for_cpu = fallback.divide(flags) if CPU_ONLY in names else (flags, flags)
    return {
        output / name: Request.from_flags(soc=name, **(for_cpu if name == CPU_ONLY else for_npu))
        for name in names
    }


def compile_all(
    model: str | Path | Checkpoint,
    requests: dict[Path, Request],
    watch: WatchOptions = _UNWATCHED,
    meanwhile: Callable[[Bundle], None] | None = None,
) -> list[Bundle]:
    """Several bundles of one model, which share the stages that they have in common.

    `meanwhile` is given each that has passed the gate, while its binaries are still being built.
    """
    first = next(iter(requests.values()))
    with first.surroundings(), eviction.leasing():
        first.passes()  # a mistake in the options is found before anything is downloaded
        config = config_of(model)
        requests = {output: request.for_model(config) for output, request in requests.items()}
        for output, request in requests.items():
            check_destination(output)
            request.check_fit(config, output)
        source = _Source.open(model, first.source).with_draft([*requests.values()])
        return _build(source, requests, watch, meanwhile)


def compile_to(stop: str, model: str, request: Request, output: Path, watch: WatchOptions) -> None:
    """Write the IR as it stands after a pass or a stage."""
    with request.surroundings(), eviction.leasing():
        passes = until(stop, request.for_model(config_of(model)).passes())
        save_module(_Source.open(model, request.source).run(passes, watch), output)


def compile_cached(model: str | Path, request: Request) -> Bundle:
    """The model's bundle from the cache, compiled now if it is not there."""
    hub_name(model)  # a misspelt bundle is not a model that lacks its options
    outside = contextvars.copy_context()
    with request.surroundings(), eviction.leasing():
        request.passes()
        request = request.for_model(config := config_of(model))
        passes, source = request.passes(), _Source.open(model, request.source).with_draft([request])
        drafting = source.draft and (source.draft.key, request.drafting, request.options)
        on_npu = any(each.name == "set-target" for each in passes)
        examples = request.gate.examples and read_text(Path(request.gate.examples))
        key = cache.key_of(
            source.key,
            fingerprint(passes),
            drafting,
            request.gate,
            examples,
            sdk_digest() if on_npu else "",
        )
        output = cache.folder("bundles") / key
        outside.run(eviction.hold, output)  # it is read for as long as the model runs
        with locked(key):
            try:
                bundle = Bundle.open(output)
                bundle.check(bundle.manifest.files)
            except InputError:
                if output.exists():
                    cache.warn_of_damage(output)
                    shutil.rmtree(output)
                request.check_fit(config, output)
                (bundle,) = _build(source, {output: request})
        return bundle


def config_of(model: str | Path | Checkpoint) -> ModelConfig | None:
    """A checkpoint's configuration, without its weights. IR and plugins' formats have none."""
    if isinstance(model, Checkpoint):
        return model.config
    path = Path(model).expanduser()
    if is_bundle(path):
        raise InputError(f"{model} is a compiled bundle", help="name the model that it came from")
    if path.suffix == ".mlir" or (path.exists() and registry.current().importer_for(path)):
        return None
    if path.suffix.lower() == ".onnx":
        remedy = f"run `npuc import {model} -o OUT.mlir`, and then `npuc emit OUT.mlir --soc SOC`"
        raise InputError(f"{model} is an ONNX graph, and this takes a whole model", help=remedy)
    return read_config(model)


def describe_pipeline(model: str | Path | None, request: Request) -> str:
    with request.surroundings():
        return pipeline_text(request.for_model(config_of(model) if model else None).passes())


def dry_run(model: str | Path, request: Request) -> tuple[Plan, Request]:
    """The plan, and the request as the model's size completes it. Nothing is refused yet."""
    with request.surroundings():
        request.passes()
        if (config := config_of(model)) is None or request.edits.pipeline is not None:
            raise InputError("--dry-run plans only a checkpoint or a GGUF file, without --pipeline")
        request = request.for_model(config)
        return request.plan(config), request


def emit(
    module: ModuleOp,
    output: Path,
    gate: GateOptions,
    host: JobOptions,
    soc: str | None = None,
    draft: ModuleOp | None = None,
) -> Bundle:
    """Write a module that has been through the pipeline as a bundle."""
    Compiler.of_host()  # what the gate needs is found missing before the slow work
    gate.held_out_examples()
    target = read_setting(module, TARGET, Target)
    if soc and target is None:
        run_pipeline(module, pass_text("set-target", soc=soc))
    elif soc and target and find_soc(soc) != find_soc(target.soc):
        raise InputError(
            f"the IR was prepared for {target.soc}, not {find_soc(soc).name}",
            help="run the pipeline again for that SoC",
        )
    (bundle,) = _emit({output: lambda: [*filter(None, (module, draft))]}, gate, host)
    return bundle


def _build(
    source: _Source,
    requests: dict[Path, Request],
    watch: WatchOptions = _UNWATCHED,
    meanwhile: Callable[[Bundle], None] | None = None,
) -> list[Bundle]:
    compiler = Compiler.of_host()  # the gate and the estimates need it: say so before the long work
    source.check(requests.values())
    # A first build of libnpuc uses a core that the passes leave idle. Its user reports errors.
    builder = ThreadPoolExecutor(1)
    builder.submit(build_library, compiler)
    builder.shutdown(wait=False)

    draft = source.checked_draft([*requests.values()])

    def lowered(request: Request) -> Iterator[ModuleOp]:
        yield source.run(request.passes(), watch)
        if draft:
            with progress.stage("the draft model"):
                module = draft.run(
                    request.for_draft(draft.config, source.config).passes(), _UNWATCHED
                )
            yield module

    gate = next(iter(requests.values())).gate
    while True:
        first = next(iter(requests.values()))
        gate = attrs.evolve(gate, has_bits_to_spare=first.with_more_bits() is not None)
        try:
            modules = {path: functools.partial(lowered, each) for path, each in requests.items()}
            return _emit(modules, gate, first.host, meanwhile)
        except TooCoarseError as error:
            steps = 1 + (error.kl > _FAR_OVER * error.limit)
            requests = {path: each.with_more_bits(steps) or each for path, each in requests.items()}
            # The limit stays that of the recipe, even if no 4-bit weight is left.
            gate = attrs.evolve(gate, max_kl=error.limit)
            budget = next(iter(requests.values())).options.quantization.raised_budget
            remarks.warn(f"{error.diagnostics[0].message}, so npuc compiles again, with {budget}")


def _emit(
    modules: Mapping[Path, Callable[[], Iterable[ModuleOp]]],
    gate: GateOptions,
    host: JobOptions,
    meanwhile: Callable[[Bundle], None] | None = None,
) -> list[Bundle]:
    """Modules are made one at a time, and are gone before the vendor's compiler starts.

    A bundle's own may be followed by its draft model's.
    """
    with ExitStack() as stack:
        folders = [stack.enter_context(replacing_folder(output)) for output in sorted(modules)]
        stack.enter_context(_collecting_rarely())
        begun, histories = [], []
        for output, folder in zip(sorted(modules), folders, strict=True):
            made = iter(modules[output]())
            histories.append(take_history(module := next(made)))
            begun.append(begin_bundle(module, folder))
            for module in made:
                take_history(module)
                begun[-1] = begun[-1].with_draft(module)
            del module
        previews = [each.preview() for each in begun]

        def check() -> None:
            for at, (each, preview) in enumerate(zip(begun, previews, strict=True)):
                begun[at] = each.reporting(run_gate(preview, each.jobs, gate, histories[at]))
                begun[at] = begun[at].reporting(report_on_draft(preview, begun[at], gate.gate))
            if meanwhile:
                for preview in previews:
                    meanwhile(preview)

        gc.collect()
        # The gate needs no binary, so it runs beside the longest stage, and ends it by failing.
        results = iter(run_jobs([job for each in begun for job in each.all_jobs], host, check))
        with progress.stage("write the manifest"):
            for each in begun:
                each.finish([next(results) for _ in each.all_jobs])
        # Read now, since another compile may replace a bundle as soon as it is in place.
        written = dict(zip(sorted(modules), map(Bundle.open, folders), strict=True))
    return [Bundle(output, written[output].manifest) for output in modules]


@contextmanager
def _collecting_rarely() -> Iterator[None]:
    """IR is millions of long-lived objects, which Python would search for cycles over and over."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000, 10, 10)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)

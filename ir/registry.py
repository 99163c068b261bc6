"""The passes, pipelines, dialects and plugins' other extensions that names stand for.

Built-ins are imported only when named: the pass `foo-bar` is whatever a `passes/*/foo_bar.py`
defines, and the dialect `foo` is the `DIALECT` of `dialects/foo`, or of `dialects/foo/ops.py`.
"""

from __future__ import annotations

import copy
import functools
import hashlib
import importlib
import importlib.metadata
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias, TypeVar, cast

import attrs
from xdsl.context import Context
from xdsl.dialects import get_all_dialects
from xdsl.ir import Dialect
from xdsl.passes import ModulePass

from npuc.ir import remarks
from npuc.ir.diagnostics import InputError, NpucError
from npuc.ir.plugin_sources import digest_of_code, importing_afresh
from npuc.ir.plugins import (
    Definition,
    Importer,
    NamedPipeline,
    crash_error,
    definitions_in,
    kind_of,
    step_options,
)

ENTRY_POINTS = "npuc.plugins"
_XDSL_ENTRY_POINTS = "xdsl.universe"
_PIPELINES = "npuc.passes.pipelines"
_PASS_FOLDERS = ("raising", "model", "quant", "steps", "htp", "cpu")
_DIALECTS = ("llm", "qdq", "qnn", "step", "cpu")
# xDSL's other passes are for its own dialects, and their names are left free for plugins.
_XDSL_PASSES = ("canonicalize", "cse", "dce")

_T = TypeVar("_T")
Step: TypeAlias = type[ModulePass] | NamedPipeline


@attrs.define
class Registry:
    """The built-ins, and the plugins added so far. Of two with one name, the first is kept."""

    files: list[Path] = attrs.Factory(list)
    """What `--load` named, for another process to load too."""
    _definitions: dict[tuple[str, str], tuple[Definition, str]] = attrs.Factory(dict)
    _code_digests: list[bytes] = attrs.Factory(list)

    def copy(self) -> Registry:
        return Registry(*map(copy.copy, attrs.astuple(self, recurse=False)))

    def find_step(self, name: str) -> Step | None:
        return self.plugins("pass").get(name) or _builtin_step(name) or _xdsl_pass(name)

    def step_names(self) -> list[str]:
        return sorted({*_builtin_step_names(), *self.plugins("pass"), *_XDSL_PASSES})

    def plugin_passes(self) -> list[type[ModulePass]]:
        return [step for step in self.plugins("pass").values() if isinstance(step, type)]

    def origin(self, name: str) -> str | None:
        """The plugin that a pass or pipeline comes from."""
        return self._definitions.get(("pass", name), (None, None))[1]

    def dialects(self) -> dict[str, Callable[[], Dialect]]:
        """Ours and the plugins', each loaded when called."""
        ours = {
            name: functools.partial(_builtin_dialect, name)
            for name in _DIALECTS
            if name in _module_names("npuc.dialects")
        }
        added = self.plugins("dialect").values()
        return {**ours, **{d.name: functools.partial(lambda same: same, d) for d in added}}

    def context(self) -> Context:
        context = Context()
        for name, load in (get_all_dialects() | self.dialects()).items():
            context.register_dialect(name, load)
        context.load_registered_dialect("builtin")
        return context

    def importer_for(self, path: Path) -> Importer | None:
        importers: dict[str, Importer] = self.plugins("importer")
        for importer in importers.values():
            try:
                if importer.accepts(path):
                    return importer
            except Exception as error:
                _warn_of(crash_error(f"the importer '{importer.name}' is skipped", error))
        return None

    def fingerprint(self) -> str:
        """Changes when any plugin's code does, or code that it imports."""
        return hashlib.sha256(b"".join(self._code_digests)).hexdigest()

    def add(self, definition: Definition, origin: str) -> None:
        kind = str(kind_of(definition))
        key = (kind, definition.name)
        earlier, holder = self._definitions.get(key, (None, None))
        if earlier is definition:
            return
        if holder or _is_builtin(definition):
            remarks.warn(
                f"the {kind} '{definition.name}' of {origin} is ignored: "
                f"{holder or 'npuc'} has one of that name",
                help="rename it",
            )
            return
        try:
            if kind == "pass":
                step_options(cast("Step", definition))
        except Exception as error:
            _warn_of(crash_error(f"cannot read the options of '{key[1]}' in {origin}", error))
            return
        self._definitions[key] = (definition, origin)

    def load_file(self, path: Path) -> None:
        """Run a Python file, and add what it defines."""
        if path.resolve() in self.files:
            return
        with importing_afresh() as imported:
            definitions = list(definitions_in(_run_file(path)))
        if not definitions:
            raise InputError(
                f"{path} defines no pass or other extension",
                help='a pass is a subclass of ModulePass, with a `name = "my-pass"` and an `apply`',
            )
        self.files.append(path.resolve())
        self._code_digests.append(digest_of_code([path.resolve()], imported))
        for definition in definitions:
            self.add(definition, f"the plugin {path}")

    def load_installed(self) -> None:
        """Add every installed package's plugins. A broken one gets a warning."""
        entries = importlib.metadata.entry_points()
        for group in (ENTRY_POINTS, _XDSL_ENTRY_POINTS):
            for entry in sorted(entries.select(group=group), key=lambda entry: entry.name):
                if entry.module.partition(".")[0] != "xdsl":
                    self._load_entry(entry)

    def _load_entry(self, entry: importlib.metadata.EntryPoint) -> None:
        origin = f"the plugin '{entry.name}' ({entry.value})"
        try:
            definitions = list(_definitions_of(entry.load()))
        except (Exception, SystemExit) as error:
            _warn_of(crash_error(f"{origin} is broken, and is skipped", error))
            return
        if not definitions:
            remarks.warn(f"{origin} defines no pass or other extension")
        package = sys.modules[entry.module.partition(".")[0]]
        folders = getattr(package, "__path__", ())
        files = [file for folder in folders for file in sorted(Path(folder).rglob("*.py"))]
        self._code_digests.append(digest_of_code(files or [Path(str(package.__file__))], ()))
        for definition in definitions:
            self.add(definition, origin)

    def plugins(self, wanted: str) -> dict[str, Any]:
        entries = self._definitions.items()
        return {name: found for (kind, name), (found, _) in entries if kind == wanted}


_chosen = ContextVar[Registry | None]("registry", default=None)


def current() -> Registry:
    """The registry that this call's command chose, or else that of the installed plugins."""
    return _chosen.get() or installed()


@functools.cache
def installed() -> Registry:
    """Nothing is added to it once it is made."""
    with _choosing(Registry()) as known:
        known.load_installed()
    return known


@contextmanager
def loaded(files: Iterable[Path]) -> Iterator[Registry]:
    """Have the plugins in these Python files within the block. Other threads don't see them."""
    with _choosing(current().copy()) as known:
        for file in files:
            known.load_file(Path(file))
        yield known


@contextmanager
def _choosing(known: Registry) -> Iterator[Registry]:
    token = _chosen.set(known)
    try:
        yield known
    finally:
        _chosen.reset(token)


def _warn_of(error: NpucError) -> None:
    for diagnostic in error.diagnostics:
        remarks.report(attrs.evolve(diagnostic, severity="warning"))


def _run_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"cannot load the plugin {path}: there is no such file")
    name = f"npuc_plugin_{hashlib.sha256(bytes(path.resolve())).hexdigest()[:12]}"
    module = ModuleType(name)
    module.__file__ = str(path)
    # Dataclasses look their module up by name.
    sys.modules[name] = module
    try:
        # Compiled afresh: cached bytecode would miss an edit made within the same second.
        exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise crash_error(f"cannot load the plugin {path}", error) from error
    return module


def _definitions_of(target: object) -> Iterator[Definition]:
    """An entry point names a module, a definition, a list of them, or an xDSL `Universe`."""
    if isinstance(target, ModuleType):
        yield from definitions_in(target)
    elif hasattr(target, "all_passes") and hasattr(target, "all_dialects"):
        yield from (load() for load in (*target.all_passes.values(), *target.all_dialects.values()))
    else:
        yield from filter(kind_of, target if isinstance(target, list | tuple) else [target])


def built_in(package: str, kind: type[_T]) -> tuple[_T, ...]:
    """What the package's modules define of this kind. To be there is to be registered."""
    return tuple(value for value in _values_in(package) if isinstance(value, kind))


@functools.cache
def _values_in(package: str) -> list[object]:
    modules = (importlib.import_module(f"{package}.{n}") for n in sorted(_module_names(package)))
    values = {id(value): value for module in modules for value in vars(module).values()}
    return [value for value in values.values() if kind_of(value)]


@functools.cache
def _module_names(package: str) -> frozenset[str]:
    folders = importlib.import_module(package).__path__
    return frozenset(module.name for module in pkgutil.iter_modules(folders))


@functools.cache
def _steps_in(module: str) -> dict[str, Step]:
    values = vars(importlib.import_module(module)).values()
    return {value.name: value for value in values if kind_of(value) == "pass"}


@functools.cache
def _pass_modules() -> dict[str, str]:
    """By the name that its pass would have, each module that may hold one."""
    packages = [f"npuc.passes.{folder}" for folder in _PASS_FOLDERS]
    return {
        module.replace("_", "-"): f"{package}.{module}"
        for package in packages
        for module in _module_names(package)
    }


def _builtin_pass(name: str) -> Step | None:
    module = _pass_modules().get(name)
    return _steps_in(module).get(name) if module else None


def _builtin_step(name: str) -> Step | None:
    return _builtin_pass(name) or _steps_in(_PIPELINES).get(name)


def _builtin_step_names() -> list[str]:
    return [*filter(_builtin_pass, _pass_modules()), *_steps_in(_PIPELINES)]


def _xdsl_pass(name: str) -> type[ModulePass] | None:
    from xdsl.transforms import get_all_passes

    return get_all_passes()[name]() if name in _XDSL_PASSES else None


def _builtin_dialect(name: str) -> Dialect:
    # A package that the runtime imports keeps its ops, and so xDSL, in a module of their own.
    module = importlib.import_module(f"npuc.dialects.{name}")
    if not hasattr(module, "DIALECT"):
        module = importlib.import_module(f"npuc.dialects.{name}.ops")
    dialect: Dialect = module.DIALECT
    return dialect


def _is_builtin(definition: Definition) -> bool:
    kind, name = kind_of(definition), definition.name
    if kind == "dialect":
        return name in (*_DIALECTS, "builtin", "func")
    if kind == "pass":
        return name in _XDSL_PASSES or _builtin_step(name) is not None
    return name in getattr(definition, "built_in_names", ())

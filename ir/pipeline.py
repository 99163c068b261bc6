"""Pipelines: from text to passes, back to text, and with plugins' passes put in their places."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from xdsl.passes import ModulePass

from npuc.ir import cache, registry, remarks
from npuc.ir.diagnostics import InputError, NpucError, nearest, unknown_name
from npuc.ir.files import cache_root
from npuc.ir.options import Option, call_text, options_of
from npuc.ir.pipeline_syntax import Call, Setting, parse_calls
from npuc.ir.plugins import NamedPipeline, crash_error


def parse_pipeline(text: str) -> list[ModulePass]:
    """The passes that `text` names, with their options set and named pipelines spelled out."""
    return list(_expand(text, ()))


def pipeline_text(passes: Iterable[ModulePass]) -> str:
    """Text that parses to the same passes. Options at their defaults are left out."""
    return ",".join(call_text(step.name, _changed_options(step)) for step in passes)


def pass_text(name: str, /, **options: Any) -> str:
    """`name{option=value}`, quoted as needed. Options that are None are left out."""
    return call_text(name, {key: value for key, value in options.items() if value is not None})


def fingerprint(passes: Sequence[ModulePass]) -> str:
    """Changes when the passes, their options, the files that those name, or any plugin changes."""
    return fingerprints(passes)[-1]


def fingerprints(passes: Sequence[ModulePass]) -> list[str]:
    """That of the first n passes, for each n from 0."""
    found = [registry.current().fingerprint()]
    for step in passes:
        is_plugin = registry.current().origin(step.name) is not None
        values = [getattr(step, o.field, o.default) for o in options_of(type(step))]
        files = sorted(file for path in _paths_in(values, is_plugin) for file in _files_in(path))
        contents = [(file, cache.digest_of(file)) for file in files]
        found.append(cache.key_of(found[-1], pipeline_text([step]), contents))
    return found


def _paths_in(value: object, even_text: bool) -> Iterator[Path]:
    """A plugin may well take a file's name as plain text."""
    if isinstance(value, tuple | list):
        for item in value:
            yield from _paths_in(item, even_text)
    elif isinstance(value, Path):
        yield value
    elif even_text and isinstance(value, str) and os.path.isfile(value):  # noqa: PTH113  (any text)
        yield Path(value)


def _files_in(path: Path) -> Iterator[Path]:
    """Through links too, but never into the cache, which every compile changes."""
    seen = {cache_root().resolve()}
    waiting = [path]
    while waiting:
        if (path := waiting.pop()).is_file():
            yield path
        elif path.is_dir() and path.resolve() not in seen:
            seen.add(path.resolve())
            waiting += sorted(path.iterdir())


def with_plugins(
    passes: Sequence[ModulePass],
    added: Iterable[str] = (),
    before: Iterable[str] = (),
    after: Iterable[str] = (),
) -> list[ModulePass]:
    """`passes`, with the user's and the plugins' passes put in their places.

    `before` and `after` hold `ANCHOR=PIPELINE`. A pass in `added` goes where its class's
    `run_before` or `run_after` says, or else first. So does, unasked, each plugin's pass that has
    such a place and needs no options.
    """
    placed = [
        (side, anchor, step)
        for side, requests in (("before", before), ("after", after))
        for anchor, steps in (_split_request(side, request) for request in requests)
        for step in steps
    ]
    placed += [(*_place_of(type(step)), step) for text in added for step in parse_pipeline(text)]
    present = {step.name for step in (*passes, *(step for _, _, step in placed))}
    volunteers = {
        kind.name: _place_of(kind)
        for kind in registry.current().plugin_passes()
        if _place_of(kind)[1] and kind.name not in present
        if not any(option.required for option in options_of(kind))
    }
    while ready := [name for name, (_, anchor) in volunteers.items() if anchor in present]:
        placed += [(*volunteers.pop(name), parse_pipeline(name)[0]) for name in ready]
        present.update(ready)
    for name, (side, anchor) in volunteers.items():
        remarks.warn(f"'{name}' is left out: it runs {side} '{anchor}', which this pipeline lacks")
    return _insert(list(passes), placed)


def _split_request(side: str, request: str) -> tuple[str, list[ModulePass]]:
    anchor, _, text = request.partition("=")
    if not text or "{" in anchor:
        example = f"--{side} 'name-tensors=my-pass{{option=1}}'"
        raise InputError(f"--{side} '{request}' must be PASS=PIPELINE", help=f"as in {example}")
    return anchor.strip(), parse_pipeline(text)


def _place_of(kind: type[ModulePass]) -> tuple[str, str]:
    if anchor := getattr(kind, "run_after", None):
        return "after", str(anchor)
    return "before", str(getattr(kind, "run_before", None) or "")


def _insert(
    passes: list[ModulePass], placed: list[tuple[str, str, ModulePass]]
) -> list[ModulePass]:
    """Each goes beside its anchor's first run, in the order given. It may be an anchor in turn."""
    waiting = list(placed)

    def claim(side: str, anchor: str) -> list[ModulePass]:
        mine = [step for where, name, step in waiting if (where, name) == (side, anchor)]
        waiting[:] = [entry for entry in waiting if entry[:2] != (side, anchor)]
        return surround(mine)

    def surround(steps: list[ModulePass]) -> list[ModulePass]:
        return [
            each
            for step in steps
            for each in (*claim("before", step.name), step, *claim("after", step.name))
        ]

    result = claim("before", "") + surround(passes)
    if waiting:
        side, anchor, step = waiting[0]
        names = dict.fromkeys(each.name for each in result)
        match = nearest(anchor, names)
        raise InputError(
            f"'{step.name}' is to run {side} '{anchor}', which is not in this pipeline",
            help=f"did you mean '{match}'?" if match else f"it has: {', '.join(names)}",
        )
    return result


def _changed_options(step: ModulePass) -> dict[str, Any]:
    values = ((o, getattr(step, o.field, o.default)) for o in options_of(type(step)))
    return {o.field: value for o, value in values if o.required or value != o.default}


def _expand(text: str, inside: tuple[str, ...]) -> Iterator[ModulePass]:
    known = registry.current()
    for call in parse_calls(text):
        # mlir-opt takes passes as flags, and Python names have underscores.
        name = call.name.text.lstrip("-")
        found = known.find_step(name) or known.find_step(name.lower().replace("_", "-"))
        if found is None:
            (cause,) = unknown_name("pass", name, known.step_names()).diagnostics
            close = nearest(name, known.step_names())
            remedies = cause.help if close else ("npuc-opt --list-passes shows them all",)
            raise call.name.error(cause.message, remedies)
        if not isinstance(found, NamedPipeline):
            yield _construct(call, found, options_of(found))
        elif found.name in inside:
            raise call.name.error(f"the pipeline '{found.name}' contains itself")
        else:
            yield from _expand(_construct(call, found.text, found.options), (*inside, found.name))


def _construct(call: Call, maker: Callable[..., Any], options: list[Option]) -> Any:
    values = _bind(call, {option.name: option for option in options})
    try:
        return maker(**values)
    except NpucError:
        raise
    except ValueError as error:
        raise call.name.error(f"'{call.name.text}' refuses its options: {error}") from None
    except Exception as error:
        raise crash_error(f"cannot set up '{call.name.text}'", error) from error


def _bind(call: Call, options: dict[str, Option]) -> dict[str, Any]:
    owner = call.name.text
    values: dict[str, Any] = {}
    for setting in (part for whole in call.settings for part in _split_flags(whole, options)):
        key = setting.key.text.lstrip("-").replace("_", "-")
        if (option := options.get(key)) is None:
            (cause,) = unknown_name("option", key, options).diagnostics
            remedies = cause.help or (f"'{owner}' takes no options",)
            raise setting.key.error(f"'{owner}' has no option '{key}'", remedies)
        if option.field in values:
            raise setting.key.error(f"the option '{key}' of '{owner}' is given twice")
        words = None if setting.values is None else [value.text for value in setting.values]
        try:
            values[option.field] = option.convert(words)
        except ValueError:
            found = f"'{','.join(words)}'" if words else "nothing"
            message = f"the option '{key}' of '{owner}' takes {option.expects}, not {found}"
            raise (setting.values or (setting.key,))[0].error(message) from None
    for option in options.values():
        if option.required and option.field not in values:
            remedy = f"write {owner}{{{option.name}=<{option.expects}>}}"
            raise call.name.error(f"'{owner}' needs the option '{option.name}'", [remedy])
    return values


def _split_flags(setting: Setting, options: dict[str, Option]) -> Iterator[Setting]:
    """In `{size=1, verbose}`, only the options' types tell that `verbose` is not a second size."""
    values, flags = list(setting.values or ()), []
    while len(values) > 1 and values[-1].kind == "word":
        option = options.get(values[-1].text.replace("_", "-"))
        if option is None or not option.is_flag:
            break
        flags.append(Setting(values.pop(), None))
    yield Setting(setting.key, tuple(values)) if flags else setting
    yield from flags

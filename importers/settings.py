"""A checkpoint's settings, from JSON or a GGUF header, read with their types and limits checked."""

import json
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import attrs

from npuc.ir.diagnostics import Diagnostic, Excerpt, InputError
from npuc.ir.files import read_text

LARGEST_SETTINGS_FILE = 16 << 20


@attrs.frozen
class Settings:
    """Named values, and the file to blame for them. A null counts as absent."""

    values: Mapping[str, Any]
    source: Path
    asked: set[str] = attrs.field(factory=set, eq=False, repr=False)
    """The keys that have been read, here or in settings made from these."""

    @staticmethod
    def read(path: Path) -> "Settings":
        return Settings(read_json_object(path), path)

    @staticmethod
    def read_if_present(path: Path) -> "Settings":
        return Settings.read(path) if path.exists() else Settings({}, path)

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, limit: int, default: int | None = None) -> int:
        value = self._required(key, default)
        if type(value) not in (int, float) or not value >= 1 or value % 1:
            raise self.wrong(key, "must be a positive whole number")
        if value > limit:
            raise self.wrong(key, f"is past npuc's limit of {limit}")
        return int(value)

    def positive(self, key: str, default: float | None = None) -> float:
        value = self._required(key, default)
        if type(value) not in (int, float) or not 0 < value < 1e30:
            raise self.wrong(key, "must be a positive number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.wrong(key, "must be true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        value = self._required(key, default)
        if not isinstance(value, str):
            raise self.wrong(key, "must be a string")
        return value

    def numbers(self, key: str, count: int) -> list[float]:
        values = self._required(key, None)
        are_positive = isinstance(values, list) and all(
            type(value) in (int, float) and 0 < value < 1e30 for value in values
        )
        if not are_positive or len(values) != count:
            raise self.wrong(key, f"must be a list of {count} positive numbers")
        return [float(value) for value in values]

    def each_layer(self, key: str, layers: int, allowed: Sequence[Any]) -> list[Any] | None:
        """A list that has one of the `allowed` values for each layer, if it is given."""
        if (values := self.get(key)) is None:
            return None
        if not isinstance(values, list) or any(value not in allowed for value in values):
            known = " and ".join(map(json.dumps, allowed))
            raise self.wrong(key, f"has a kind of layer other than {known}")
        if len(values) < layers:
            raise self.wrong(key, f"describes {len(values)} of the {layers} layers")
        return values[:layers]

    def only(
        self, known: Iterable[str], help: str, values: Mapping[str, Iterable[Any]] | None = None
    ) -> None:
        """Refuse any setting but the `known` ones, which may have wildcards, and those of `values`.

        An unknown one passes if it is null, false or empty: tools save each new feature as off.
        Case doesn't count in a value.
        """
        known, values = [*known], values or {}
        for key, value in self.values.items():
            if key in values and value is not None:
                if str(value).lower() not in (allowed := [str(v).lower() for v in values[key]]):
                    complaint = f"is not implemented: npuc reads {', '.join(allowed)}"
                    raise self.wrong(key, complaint, help)
            elif not (_is_off(value) or any(fnmatchcase(key, pattern) for pattern in known)):
                raise self.wrong(key, "is not implemented, and may change the model", help)

    def changed(self, **values: Any) -> "Settings":
        return Settings({**self.values, **values}, self.source, self.asked)

    def section(self, key: str) -> "Settings":
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.wrong(key, "must be an object")
        return Settings(value, self.source, self.asked)

    def wrong(self, key: str, complaint: str, help: str | None = None) -> InputError:
        shown = json.dumps(self.values.get(key), default=str)
        shown = shown if len(shown) <= 120 else f"{shown[:120]}…"
        return self.error(f"{key} = {shown} {complaint}", help)

    def error(self, message: str, help: str | None = None) -> InputError:
        return InputError(Diagnostic(message, place=str(self.source), help=(help,) if help else ()))

    def _required(self, key: str, default: Any) -> Any:
        value = self.get(key, default)
        if value is None:
            raise self.error(f"the setting {key} is missing")
        return value


def _is_off(value: Any) -> bool:
    return value is None or value is False or value in ("", [], {})


def read_limited_text(path: Path, limit: int = LARGEST_SETTINGS_FILE) -> str:
    if path.is_file() and path.stat().st_size > limit:
        raise InputError(f"{path} is larger than npuc's limit of {limit >> 20} MiB")
    return read_text(path)


def read_json_object(path: Path, limit: int = LARGEST_SETTINGS_FILE) -> dict[str, Any]:
    if not isinstance(document := read_json(path, limit), dict):
        raise InputError(f"{path} must hold a JSON object")
    return document


def read_json(path: Path, limit: int = LARGEST_SETTINGS_FILE) -> Any:
    text = read_limited_text(path, limit)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = text.split("\n")[error.lineno - 1]
        raise InputError(
            Diagnostic(
                f"{path.name} is not valid JSON: {error.msg}",
                place=f"{path}:{error.lineno}:{error.colno}",
                excerpt=Excerpt(line, error.colno - 1),
            )
        ) from None
    except (RecursionError, ValueError):
        raise InputError(f"{path} is nested too deeply or holds too long a number") from None

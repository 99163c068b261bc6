"""The code that a plugin runs, its imports included, so that an edit to any of it is noticed."""

import ast
import hashlib
import importlib.util
import site
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_imported: dict[str, dict[Path, bytes]] = {}
"""The user's own packages that plugins have imported, with their files as they then were."""


@contextmanager
def importing_afresh() -> Iterator[set[str]]:
    """Has edited modules imported again. Gives a set that ends with the user's packages."""
    if any(_read(files) != files for files in _imported.values()):
        # All go, since one that is unchanged may hold on to one that is not.
        for name in [name for name in sys.modules if name.partition(".")[0] in _imported]:
            del sys.modules[name]
        _imported.clear()
    before, packages = set(sys.modules), set[str]()
    # Cached bytecode would miss an edit made within the same second.
    was_off, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield packages
    finally:
        sys.dont_write_bytecode = was_off
    new = {name.partition(".")[0] for name in sys.modules.keys() - before}
    # Those imported before count too: Python would not have imported them a second time.
    packages.update(_imported, (name for name in new if not all(map(_is_installed, _places(name)))))


def digest_of_code(files: Iterable[Path], packages: Iterable[str]) -> bytes:
    """Changes with the files, the packages, and whatever those import, however late they do."""
    sources = _read(files)
    waiting, seen, stamps = {*packages, *_imports(sources.values())}, {"npuc"}, []
    while waiting := waiting - seen - sys.stdlib_module_names:
        seen.add(name := waiting.pop())
        places = _places(name)
        if places and all(map(_is_installed, places)):
            # pip writes a package anew, which spares reading all of one such as torch.
            stamps.append((name, [path.stat().st_mtime_ns for path in places if path.is_file()]))
        elif places:
            found = _read(f for place in places for f in (place, *place.rglob("*.py")))
            sources |= found
            _imported[name] = found
            waiting |= _imports(found.values())
    contents = sorted((path, hashlib.sha256(text).digest()) for path, text in sources.items())
    return hashlib.sha256(repr((contents, sorted(stamps))).encode()).digest()


def _read(paths: Iterable[Path]) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in paths if path.is_file()}


def _imports(sources: Iterable[bytes]) -> set[str]:
    names: list[str] = []
    for source in sources:
        with suppress(SyntaxError, ValueError):  # Python will say so, if the file is ever imported
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.Import):
                    names += [alias.name for alias in node.names]
                elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                    names.append(node.module)
    return {name.partition(".")[0] for name in names}


def _places(package: str) -> list[Path]:
    """Its own file, and its folders if it has any."""
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    origin = [spec.origin] if spec.has_location and spec.origin else []
    return [Path(place) for place in (*origin, *(spec.submodule_search_locations or ()))]


def _is_installed(path: Path) -> bool:
    """Also in another environment, whose packages a .pth file or PYTHONPATH lends to this one."""
    own = (*site.getsitepackages(), site.getusersitepackages())
    return any(map(path.is_relative_to, own)) or "site-packages" in path.parts

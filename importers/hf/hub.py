"""Finding a model's files: on disk, in the Hugging Face cache, or on the hub."""

import glob
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import parse_qs, unquote

import attrs

from npuc.ir import progress
from npuc.ir.diagnostics import InputError, nearest

_WORD, _STEP = r"\w[\w.-]*", r"[^./\\@\0][^/\\@\0]*"
_REPOSITORY = rf"(?!(datasets|spaces|collections)/)(?P<repository>{_WORD}/{_WORD})"
_REVISION = rf"(?P<revision>refs/\w+/{_WORD}|{_WORD})"
_WITHIN = rf"(?P<within>{_STEP}(/{_STEP})*)"
_GGUF = rf"(?P<within>({_STEP}/)*{_STEP}\.gguf)"
_SITE = r"((https?:/+)?(www\.)?(huggingface|hf)\.co/)"
_FORMS = (
    rf"{_SITE}{_REPOSITORY}/(tree|blob|resolve|raw|commit)/{_REVISION}(/{_WITHIN})?",
    rf"hf:/+(models/)?{_REPOSITORY}(@{_REVISION})?(/{_WITHIN})?",
    rf"({_SITE}|hf:/+)?{_REPOSITORY}@{_REVISION}/{_GGUF}",
    rf"({_SITE}|hf:/+)?{_REPOSITORY}(/{_GGUF})?(@(?P<revision>{_WORD}(/{_WORD})*))?",
)
_FILES = (".gguf", ".safetensors", ".json", ".mlir", ".md")


@attrs.frozen
class HubName:
    repository: str
    revision: str
    within: str
    """A file or a folder of the repository, or nothing."""


def hub_name(model: str | Path) -> HubName | None:
    """The parts of a name on the hub, or None for a path that exists. Anything else is refused."""
    path = Path(model).expanduser()
    if path.exists():
        return None
    text, query = str(model).strip(), ""
    if is_url := re.match(rf"{_SITE}|\w+:/[/\w]", text):
        text, _, query = text.partition("#")[0].partition("?")
        text = unquote(text)
    matches = (re.fullmatch(form, text.rstrip("/"), re.ASCII) for form in _FORMS)
    name = next(filter(None, matches), None)
    if name and not name["repository"].endswith(_FILES):
        # A model's page names the GGUF file that was clicked on in its query.
        shown = re.fullmatch(_GGUF, parse_qs(query).get("show_file_info", [""])[0])
        within = shown[0] if shown else name["within"] or ""
        return HubName(name["repository"], name["revision"] or "main", within)
    if is_url and "://" in str(model):
        message = f"{model} is not the address of a model on the Hugging Face hub"
        raise InputError(message, help="give a model's page or one of its files, or download it")
    raise _no_such_path(path)


def locate(model: str | Path, patterns: Sequence[str], is_whole: Callable[[Path], bool]) -> Path:
    """The file or folder of a path, or of a name or URL on the hub.

    A folder's files that match `patterns` are downloaded, unless it is cached and `is_whole`.
    """
    if not (name := hub_name(model)):
        return Path(model).expanduser().absolute()
    within, cached = Path(name.within), _cached_snapshot(name.repository, name.revision)
    if within.suffix == ".gguf":
        wanted = [glob.escape(part.as_posix()) for part in gguf_parts(within)]
        is_cached = cached and all(part.is_file() for part in gguf_parts(cached / within))
    else:
        folder = within.parent if within.suffix in _FILES else within
        wanted = [Path(glob.escape(str(folder)), pattern).as_posix() for pattern in patterns]
        is_cached = cached and is_whole(cached / folder)
        if not within.name.endswith((".safetensors", "config.json", "index.json")):
            within = folder
    root = cached if cached and is_cached else _download(name.repository, name.revision, wanted)
    if within.name and not (root / within).exists():
        if within.suffix == ".safetensors" and is_whole(root / within.parent):
            return root / within.parent  # its weights were not asked for
        raise InputError(f"the model {name.repository} has no {within.as_posix()}")
    return root / within


def gguf_parts(path: Path) -> list[Path]:
    """The files of a GGUF model. A split one is named `NAME-00001-of-00003.gguf`."""
    split = re.fullmatch(r"(.*)-\d{5}-of-(00\d{3})\.gguf", path.name)
    if not split:
        return [path]
    numbers = range(1, max(int(split[2]), 1) + 1)
    return [path.with_name(f"{split[1]}-{number:05}-of-{split[2]}.gguf") for number in numbers]


def _cached_snapshot(repository: str, revision: str) -> Path | None:
    # The cache's layout is documented, and importing the client to read it takes 0.2 s.
    from huggingface_hub.constants import HF_HUB_CACHE

    folder = Path(HF_HUB_CACHE, f"models--{repository.replace('/', '--')}").absolute()
    reference = folder / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    snapshot = folder / "snapshots" / commit
    return snapshot if snapshot.is_dir() else None


def _download(repository: str, revision: str, patterns: Sequence[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        with progress.stage(f"download {repository}"):
            folder = snapshot_download(repository, revision=revision, allow_patterns=[*patterns])
    except errors.GatedRepoError:
        remedy = f"accept its terms at https://huggingface.co/{repository}, and run `hf auth login`"
        raise InputError(f"the model {repository} is gated", help=remedy) from None
    except errors.RevisionNotFoundError:
        raise InputError(f"the model {repository} has no revision '{revision}'") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        message = f"'{repository}' is neither a folder nor a model on the Hugging Face hub"
        remedy = _suggestion(repository) or "for a private model, run `hf auth login`"
        raise InputError(message, help=remedy) from None
    except (OSError, errors.HTTPError) as error:  # type: ignore[attr-defined]
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        message = f"'{repository}' is not a folder, and downloading it failed: {reason}"
        remedy = _suggestion(repository) or "check the name and the network, or name a folder"
        raise InputError(message, help=remedy) from None
    return Path(folder).absolute()


def _suggestion(repository: str) -> str | None:
    from huggingface_hub.constants import HF_HUB_CACHE

    cached = (
        folder.parent.name.removeprefix("models--").replace("--", "/")
        for folder in Path(HF_HUB_CACHE).glob("models--*/snapshots")
    )
    match = nearest(repository, {*cached, *_neighbours(Path(repository))} - {repository})
    return match and f"did you mean '{match}'?"


def _neighbours(path: Path) -> list[str]:
    return [str(other) for other in path.parent.glob("*")]


def _no_such_path(path: Path) -> InputError:
    match = nearest(path.name, (Path(other).name for other in _neighbours(path)))
    remedy = "name a checkpoint's folder, a GGUF file, or a hub model as OWNER/NAME"
    return InputError(
        f"there is no model at {path}",
        help=f"did you mean '{path.with_name(match)}'?" if match else remedy,
    )

"""Finding a model's files: on disk, in the Hugging Face cache, or on the hub."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from npuc.ir import progress
from npuc.ir.diagnostics import InputError, nearest

_HUB_NAME = re.compile(
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(/(?P<file>(\w[\w.-]*/)*\w[\w.-]*\.gguf))?"
    r"(@(?P<revision>\w[\w.-]*(/\w[\w.-]*)*))?",
    re.ASCII,
)
_HUB_URL = re.compile(r"^(https://(huggingface\.co|hf\.co)/|hf://|hf\.co/)")


def hub_name(model: str | Path) -> re.Match[str] | None:
    """The parts of a name on the hub, or None for a path that exists. Anything else is refused."""
    path = Path(model).expanduser()
    if path.exists():
        return None
    name = _HUB_NAME.fullmatch(_HUB_URL.sub("", str(model)).rstrip("/"))
    if not name or name["repository"].endswith((".gguf", ".safetensors", ".json", ".mlir")):
        raise _no_such_path(path)
    return name


def locate(model: str | Path, patterns: Sequence[str], is_whole: Callable[[Path], bool]) -> Path:
    """The file or folder of a path, `owner/name[@revision]` or `owner/name/file.gguf`.

    The files that match `patterns` are downloaded, unless a cached folder already `is_whole`.
    """
    if not (name := hub_name(model)):
        return Path(model).expanduser().absolute()
    repository, revision = name["repository"], name["revision"] or "main"
    cached = _cached_snapshot(repository, revision)
    if file := name["file"]:
        if cached and all(part.is_file() for part in gguf_parts(cached / file)):
            return cached / file
        wanted = [part.as_posix() for part in gguf_parts(Path(file))]
        found = _download(repository, revision, wanted) / file
        if not found.is_file():
            raise InputError(f"the model {repository} has no file {file}")
        return found
    if cached and is_whole(cached):
        return cached
    return _download(repository, revision, patterns)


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

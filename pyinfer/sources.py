"""From what a user names to a GGUF file on disk: downloading and converting as needed."""

import contextlib
import fnmatch
import hashlib
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

from .errors import InputError, ModelError
from .files import cache_folder, remove_abandoned
from .gguf_file import shard_names
from .making import convert
from .making.mixes import QUANTS
from .progress import is_watched

HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<quant>[\w.-]+))?")
PREFERRED_QUANTS = ("Q4_K_M", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0", "BF16", "F16")
CHECKPOINT_FILES = ("config.json", "generation_config.json", "tokenizer*", "chat_template.jinja", "model*.safetensors*")


def locate(source: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """A file or a checkpoint's folder on this machine, and the quantization that was asked for, if any."""
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a model is named by a path or a hub name, not by {type(source).__name__}")
    path = Path(source).expanduser()
    name = HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    # What looks like a local file never goes to the network, even if it isn't there.
    if name and not path.exists() and not name["repo"].endswith(".gguf"):
        return _download(name["repo"], name["quant"]), name["quant"] and name["quant"].upper()
    return path, None


def find_gguf(source: str | os.PathLike[str]) -> Path:
    path, quant = locate(source)
    return _converted(path, quant) if path.is_dir() else path


def _is_checkpoint_file(name: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in CHECKPOINT_FILES) and "/" not in name


def _converted(folder: Path, quant: str | None) -> Path:
    """Converts a checkpoint once. The cached file's name changes with any of the checkpoint's files."""

    def digest(value: object) -> str:
        return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]

    try:
        files = [
            (path.name, path.stat().st_size, path.stat().st_mtime_ns)
            for path in sorted(folder.iterdir())
            if _is_checkpoint_file(path.name)
        ]
        stem = digest([folder.resolve(), quant])
        path = cache_folder() / "converted" / f"{stem}-{digest([convert.VERSION, files])}.gguf"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            remove_abandoned(path.parent)
            convert.convert(folder, path, quant)
            for outdated in set(path.parent.glob(f"{stem}-*.gguf")) - {path}:
                outdated.unlink(missing_ok=True)
    except OSError as error:
        raise ModelError(f"can't convert {folder}: {error}") from None
    return path


def choose_files(repo: str, files: list[str], quant: str | None) -> list[str]:
    """The files to fetch: one GGUF model, or else the checkpoint."""
    ggufs = sorted(name for name in files if name.endswith(".gguf") and not re.search("mmproj|imatrix", name.lower()))
    checkpoint = [name for name in files if _is_checkpoint_file(name)]
    if (
        not ggufs
        and (not quant or quant.upper() in QUANTS)
        and any(name.endswith(".safetensors") for name in checkpoint)
    ):
        # The weights come last, so that an interrupted download never passes for a model without a tokenizer.
        return sorted(checkpoint, key=lambda name: name.endswith(".safetensors"))
    for wanted in [quant] if quant else PREFERRED_QUANTS:
        ending = re.compile(
            rf"(^|[-._/]){re.escape(wanted.removesuffix('.gguf'))}(-\d{{5}}-of-\d{{5}})?\.gguf$", re.IGNORECASE
        )
        if matching := [name for name in ggufs if ending.search(name)]:
            return shard_names(min(matching, key=len))
    if ggufs and ggufs == shard_names(ggufs[0]) and not quant:
        return ggufs
    offered = (
        f"name one of these after a colon: {', '.join(PurePosixPath(name).name for name in ggufs)}"
        if ggufs
        else f"a checkpoint with safetensors converts to {', '.join(QUANTS)}"
    )
    raise ModelError(f"{repo} has no {quant or 'default'} model; {offered}")


def _download(repo: str, quant: str | None) -> Path:
    """A GGUF file, or a checkpoint's folder."""
    import huggingface_hub as hub
    from tqdm.auto import tqdm

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, name: str = "", **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": not is_watched(), "leave": False})

    try:
        names = choose_files(repo, [file.rfilename for file in hub.model_info(repo).siblings or []], quant)
        first = Path(hub.hf_hub_download(repo, names[0], tqdm_class=Bar))
        commit = first.parents[names[0].count("/")].name  # its files match, and once cached need no request
        for name in names[1:]:
            hub.hf_hub_download(repo, name, revision=commit, tqdm_class=Bar)
    except ModelError:
        raise
    except Exception as error:  # the hub's client raises its HTTP library's errors as they are
        cause = " ".join(str(error).split())
        problem = ModelError(f"{repo!r} is not a local path, and the Hugging Face hub didn't give it: {cause}")
        first = _downloaded_earlier(repo, quant, problem)
    return first if first.suffix == ".gguf" else first.parent


def _downloaded_earlier(repo: str, quant: str | None, problem: ModelError) -> Path:
    import huggingface_hub as hub

    with contextlib.suppress(hub.CacheNotFound, ModelError):
        for cached in hub.scan_cache_dir().repos:
            if cached.repo_id == repo and cached.repo_type == "model" and "main" in cached.refs:
                folder = cached.refs["main"].snapshot_path
                return (
                    folder
                    / choose_files(repo, [path.relative_to(folder).as_posix() for path in folder.rglob("*")], quant)[0]
                )
    raise problem from None

"""A name for a model's weights that comes from their content. Stored blocks depend on every step of it."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from blockmgr.errors import ConfigError, LayoutError
from blockmgr.layouts.file import StrPath
from blockmgr.transfer.tensors import digest

_WAY_OUT = "name the weights yourself with weight_version"
_WEIGHTS = {".bin", ".gguf", ".pt", ".pth", ".safetensors", ".tensors"}
# Notes, logs, and the files of a disk tier that is kept beside the weights.
_IGNORED = {".md", ".log", ".pyc", ".blocks", ".index"}
_CONFIGS = {
    *("adapter_config.json", "config.json", "hf_quant_config.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
}
# They say where and how a model is run or was saved, not what it computes.
_INCIDENTAL = ("_name_or_path", "transformers_version", "use_cache")
_CHUNK_BYTES, _READERS = 8 << 20, 8


def fingerprint(
    model: torch.nn.Module | Mapping[str, torch.Tensor] | StrPath,
    *,
    revision: str | None = None,
    download_dir: StrPath | None = None,
) -> str:
    """A name for `weight_version` that is equal for equal content, on any machine, and differs if one byte does.

    `model` is a module (its parameters, buffers and config), a state dict, a checkpoint's folder or file, or the name
    of a hub model that was downloaded at `revision` into `download_dir`. A folder is read once, in full. A hub model is
    named by the hashes that the hub gave its files, so it is not read. Compare only names of the same kind of thing.
    """
    if isinstance(model, torch.nn.Module):
        tensors = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
        return _hash(
            [
                tensors_name(sorted(tensors.items())),
                json.dumps(config_of(getattr(model, "config", None)), sort_keys=True, default=str),
            ]
        )
    if isinstance(model, Mapping):
        return tensors_name(sorted(model.items(), key=lambda item: str(item[0])))
    if not isinstance(model, str | os.PathLike):
        raise ConfigError(f"cannot fingerprint a {type(model).__name__}; pass a module, a state dict or a path")
    try:
        return _checkpoint_name(_find(model, revision, download_dir))
    except (OSError, RuntimeError) as error:  # The latter is for a reader that cannot start, or get its buffer.
        raise ConfigError(f"cannot read the checkpoint {os.fspath(model)!r} ({error}); {_WAY_OUT}") from error


def sampled_name(checkpoint: StrPath) -> str:
    """The name that blockmgr 0.1 gave a checkpoint. As an engine's `weight_version`, it finds what 0.1 stored."""

    def sampled(path: Path) -> object:
        if (target := path.resolve()).parent.name == "blobs":
            return target.name
        status = target.stat()
        with target.open("rb") as file:
            samples = b"".join(os.pread(file.fileno(), 4096, status.st_size * index // 64) for index in range(64))
        return status.st_size, status.st_mtime_ns, hashlib.sha256(samples).hexdigest()

    root = _find(checkpoint, None, None)
    files = sorted(filter(Path.is_file, root.iterdir())) if root.is_dir() else [root]
    return _hash([(path.name, sampled(path)) for path in files if path.suffix in _WEIGHTS] + _configs(files))


def tensors_name(tensors: Iterable[tuple[str, torch.Tensor]]) -> str:
    lines = []
    for name, tensor in tensors:
        try:
            content = digest(tensor)
        except LayoutError as error:
            raise ConfigError(f"cannot digest {name} ({error}); {_WAY_OUT}") from error
        lines.append(f"{name} {tensor.dtype} {tuple(tensor.shape)} {content}\n")
    if not lines:
        raise ConfigError(f"the model has no tensors; {_WAY_OUT}")
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def config_of(config: Any) -> dict[str, Any]:
    """A transformers config, less what has no bearing on the model's output."""
    fields: dict[str, Any] = getattr(config, "to_dict", dict)()
    return {name: value for name, value in fields.items() if name not in _INCIDENTAL}


def _find(model: StrPath, revision: str | None, download_dir: StrPath | None) -> Path:
    if os.path.exists(path := os.path.expanduser(model)):
        return Path(path)
    try:
        from huggingface_hub import try_to_load_from_cache

        cache = None if download_dir is None else Path(download_dir)
        for name in ("config.json", "adapter_config.json"):
            if isinstance(config := try_to_load_from_cache(path, name, cache_dir=cache, revision=revision), str):
                return Path(config).parent
    except (ImportError, ValueError):  # Then it cannot be a hub model.
        pass
    raise ConfigError(f"{path!r} is neither a path nor a downloaded hub model; {_WAY_OUT}")


def _checkpoint_name(root: Path) -> str:
    if root.is_file():
        return _file_name(root)
    files = sorted(_walk(root, ()))
    weights = [path for path in files if path.suffix in _WEIGHTS]
    if not weights:
        raise ConfigError(f"found no weight files in {str(root)!r}; {_WAY_OUT}")
    if all(map(_hub_hash, weights)):
        # Which other files were downloaded depends on who did it. Engines leave out the weights under original/.
        used = [path for path in weights if path.parent != root / "original"] or weights
        facts: list[object] = [(str(path.relative_to(root)), _hub_hash(path)) for path in used]
        facts += _configs(path for path in files if path.parent == root)
        return _hash(facts + [(path.name, path.read_bytes()) for path in files if path.suffix == ".py"])
    with ThreadPoolExecutor(_READERS, "blockmgr-fingerprint") as readers:
        names = list(readers.map(_file_name, files))
    return _hash([(str(path.relative_to(root)), name) for path, name in zip(files, names, strict=True)])


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Follows links, but not back into a folder that it is inside."""
    for path in folder.iterdir():
        if path.name.startswith(".") or path.suffix in _IGNORED:
            continue
        if path.is_file():
            yield path
        elif (
            path.is_dir() and path.name != "lost+found" and path.resolve() not in (inside := (*above, folder.resolve()))
        ):
            yield from _walk(path, inside)


def _file_name(path: Path) -> str:
    state = hashlib.sha256()
    buffer = torch.empty(_CHUNK_BYTES, dtype=torch.uint8, device="cpu")
    with path.open("rb") as file:
        while count := file.readinto(buffer.numpy().data):
            state.update(f"{count} {digest(buffer[:count])}\n".encode())
    return state.hexdigest()


def _hub_hash(path: Path) -> str | None:
    """The hub's cache links each file to one that is named by its SHA-256, or by its hash in git."""
    target = path.resolve()
    return target.name if target.parent.name == "blobs" and re.fullmatch("[0-9a-f]{40,64}", target.name) else None


def _configs(files: Iterable[Path]) -> list[tuple[str, object]]:
    return [(path.name, path.read_bytes()) for path in files if path.name in _CONFIGS]


def _hash(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()

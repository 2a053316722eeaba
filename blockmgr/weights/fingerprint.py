"""A name for a model's weights that comes from their content. Stored blocks depend on every step of it."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from blockmgr.errors import CapacityError, ConfigError, LayoutError
from blockmgr.layouts.file import StrPath
from blockmgr.runtime.threads import WorkerPool
from blockmgr.transfer.tensors import digest

_WAY_OUT = "name the weights yourself with weight_version"
_WEIGHTS = {".bin", ".gguf", ".pt", ".pth", ".safetensors", ".tensors"}
# Files with no bearing on the KV of given tokens, which one download or copy has and another lacks.
_IGNORED = re.compile(
    r"\..*|lost\+found|__pycache__|rank-[\d.]+"  # The last is a disk tier that is kept beside the weights.
    r"|(LICENSE|NOTICE).*|.*\.(md|log|out|pdf|png|jpg|gif)"
    r"|(tokenizer|vocab|merges|special_tokens_map|added_tokens|chat_template|generation_config).*\.(json|txt|model|jinja)"
    r"|original"  # The same weights in their maker's format, which engines do not download.
)
_CONFIGS = {
    *("adapter_config.json", "config.json", "hf_quant_config.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
}
# They say where and how a model is run or was saved, not what it computes.
_INCIDENTAL = ("_name_or_path", "transformers_version", "use_cache")
# What decides the output of a PEFT layer, besides its tensors.
_ADAPTER_SETTINGS = ("scaling", "_active_adapter", "_disable_adapters", "merged_adapters")
_CHUNK_BYTES, _READERS = 1 << 20, 16


def fingerprint(
    model: torch.nn.Module | Mapping[str, torch.Tensor] | StrPath,
    *,
    revision: str | None = None,
    download_dir: StrPath | None = None,
) -> str:
    """A name for `weight_version` that is equal for equal content, on any machine, and differs if one byte does.

    `model` is a module (its parameters, buffers, config and adapters), a state dict, a checkpoint's folder or file, or
    the name of a hub model that was downloaded at `revision` into `download_dir`. A folder is read once, in full, but
    for weights whose hash the hub has given. A download and its copy are equal; a module and its folder are not.
    """
    if isinstance(model, torch.nn.Module):
        return _module_name(model)
    if isinstance(model, Mapping):
        return tensors_name(sorted(model.items(), key=lambda item: str(item[0])))
    if not isinstance(model, str | os.PathLike):
        raise ConfigError(f"cannot fingerprint a {type(model).__name__}; pass a module, a state dict or a path")
    try:
        return _checkpoint_name(_find(model, revision, download_dir))
    except (OSError, CapacityError) as error:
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


def file_stamps(path: str) -> object:
    """Changes when a checkpoint is written, replaced or linked elsewhere. It reads no file.

    An engine reads the files and we read them again, so their name counts only if this stayed the same in between.
    """
    with contextlib.suppress(OSError):
        files = sorted(Path(path).iterdir()) if os.path.isdir(path) else [Path(path)]
        stats = [file.stat() for file in files if file.suffix in _WEIGHTS or file.suffix == ".json"]
        return [(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in stats]
    return None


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


def _module_name(model: torch.nn.Module) -> str:
    tensors = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
    facts = [config_of(getattr(model, "config", None))]
    for path, module in model.named_modules():
        if any(isinstance(value, torch.ScriptObject) for value in vars(module).values()):
            raise ConfigError(f"{path or 'the model'} keeps its weights packed, outside its parameters; {_WAY_OUT}")
        if hasattr(type(module), "adapter_layer_names"):
            facts.append({name: vars(module).get(name) for name in _ADAPTER_SETTINGS})
    return _hash([tensors_name(sorted(tensors.items())), json.dumps(facts, sort_keys=True, default=str)])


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
    """For a hub model of only weights and configs, this is also its name in release 0.1."""
    if root.is_file():
        return _sha256(root)
    files = sorted(_walk(root, ()))
    weights = [path for path in files if path.suffix in _WEIGHTS]
    if not weights:
        raise ConfigError(f"found no weight files in {str(root)!r}; {_WAY_OUT}")
    configs = [path for path in files if path.parent == root and path.name in _CONFIGS]
    hashed = weights + [path for path in files if path not in weights + configs and not _only_lists(path, weights)]
    readers = WorkerPool("fingerprint", _READERS)
    try:
        reads = [readers.call(_sha256, path) for path in hashed]
        hashes = [read.wait() for read in reads]
    finally:
        readers.close(time.monotonic() + 1)
    return _hash([*zip((str(path.relative_to(root)) for path in hashed), hashes, strict=True), *_configs(configs)])


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Follows links, but not back into a folder that it is inside."""
    for path in folder.iterdir():
        if _IGNORED.fullmatch(path.name):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in (inside := (*above, folder.resolve())):
            yield from _walk(path, inside)


def _only_lists(path: Path, weights: list[Path]) -> bool:
    """Whether this is an index of all the weight files. Another index chooses among them."""
    if path.name.endswith(".index.json"):
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            return {path.parent / name for name in {*json.loads(path.read_bytes())["weight_map"].values()}} == {
                *weights
            }
    return False


def _sha256(path: Path) -> str:
    # The hub's cache names a large file by this hash, and then links to it. A later write makes that name untrue.
    blob = path.resolve()
    from_hub = path.is_symlink() and blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name)
    if from_hub and blob.stat().st_mtime_ns <= path.lstat().st_mtime_ns:
        return blob.name
    state = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            state.update(chunk)
    return state.hexdigest()


def _configs(files: Iterable[Path]) -> list[tuple[str, object]]:
    return [(path.name, path.read_bytes()) for path in files if path.name in _CONFIGS]


def _hash(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()

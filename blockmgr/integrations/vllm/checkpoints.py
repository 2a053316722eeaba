"""Names for the files that vLLM loads: the model's checkpoint and LoRA adapters.

vLLM reads the files and we read them again, so a name counts only if they did not change in between.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from blockmgr.cache.description import private_name
from blockmgr.errors import ConfigError
from blockmgr.weights.fingerprint import file_stamps, fingerprint

# Load formats that take the weights from the model's own files. The second kind chooses other files than the default.
_DEFAULT_FILES = {"auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "gguf"}
_OTHER_FILES = {"mistral", "pt", "sharded_state", "runai_streamer_sharded", "bitsandbytes"}

_at_start: dict[str, object] = {}


def watch_start(model_config: Any) -> None:
    path = model_config.model_weights or model_config.model
    _at_start[path] = file_stamps(path)


def checkpoint_name(vllm_config: Any) -> str:
    """The fingerprint of the checkpoint that was loaded. A `ConfigError` says why there is none."""
    model, load = vllm_config.model_config, vllm_config.load_config
    path = model.model_weights or model.model
    if load.load_format not in _DEFAULT_FILES | _OTHER_FILES:
        raise ConfigError(f"--load-format {load.load_format} may not read {path!r}; name the weights in weight_version")
    revision = getattr(model.hf_config, "_commit_hash", None) or model.revision
    name = fingerprint(path, revision=revision, download_dir=load.download_dir)
    if _at_start.get(path, stamps := file_stamps(path)) != stamps:
        raise ConfigError(f"{path!r} changed while vLLM was loading it; start again")
    return name if load.load_format in _DEFAULT_FILES else f"{name} {load.load_format} {load.model_loader_extra_config}"


class _Adapter(NamedTuple):
    """An adapter's files as they were last seen, and the name of what the workers hold, if that is known."""

    files: tuple[str, object]
    name: str | None
    on_disk: bool


class AdapterNames:
    """Owns the content names of the adapters that the workers have loaded. The scheduler's thread calls it.

    vLLM's hashes cover only an adapter's name and path, and the tiers outlive the files at that path.
    """

    def __init__(self) -> None:
        self._loaded: dict[int, _Adapter] = {}
        self._hashed: dict[tuple[str, str], str | None] = {}

    def of(self, lora: Any) -> tuple[str | None, bool]:
        """Its name, or None if it must not be cached, and whether vLLM's hashes stood for other weights until now."""
        files, known = (lora.lora_path, file_stamps(lora.lora_path)), self._loaded.get(lora.lora_int_id)
        if known is None or known.files != files or (lora.load_inplace and not (known.name and known.on_disk)):
            try:
                found = _Adapter(files, fingerprint(lora.lora_path), True)
            except ConfigError:  # Its tensors came from memory.
                found = _Adapter(files, private_name(), False)
            if known is not None and not lora.load_inplace and found.name != known.name:
                # A worker keeps the old weights until it evicts them, and then reads the new ones without a word.
                found = found._replace(name=None)
            known = self._loaded[lora.lora_int_id] = found
        hashed = lora.lora_name, lora.lora_path
        replaced, self._hashed[hashed] = self._hashed.get(hashed, known.name) != known.name, known.name
        return known.name, replaced

    def unload(self, lora_id: int) -> None:
        self._loaded.pop(lora_id, None)

    def forget_in_memory(self) -> None:
        """A trainer may have replaced such an adapter, and nothing would show it."""
        self._loaded = {lora_id: adapter for lora_id, adapter in self._loaded.items() if adapter.on_disk}

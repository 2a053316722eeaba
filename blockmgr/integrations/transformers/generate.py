"""`generate`, starting from the longest prefix of each prompt that was ever computed."""

from __future__ import annotations

import contextlib
import logging
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor

from blockmgr.cache.labels import checked_keep, checked_ttl
from blockmgr.cache.manager import BlockManager, internals_of
from blockmgr.errors import ConfigError
from blockmgr.integrations.control import open_manager
from blockmgr.integrations.options import DEFAULT_HOST_BYTES, manager_options
from blockmgr.integrations.transformers.model import Resumer, furthest, padding
from blockmgr.integrations.transformers.options import check_call, option, stable_length
from blockmgr.integrations.transformers.paging import Pager, batch_of
from blockmgr.integrations.transformers.state import model_state, salt_of_0_1, state_as_built
from blockmgr.weights.fingerprint import tensors_name

_log = logging.getLogger(__name__)

_PAGE_SIZE = 16


class _CallTerms(NamedTuple):
    """What a call asks of its store, and how many deletions there had been when it began."""

    tenant: str
    ttl: float | None
    keep: int
    deletions: int


class PrefixCache:
    """Keeps a model's KV in host memory, on disk, at peers or in a shared store. `generate` stands in for the model's.

    The options are `BlockManager`'s tiers and controls, `weight_version`, and `control`, a directory through which
    `blockmgr control` reaches it. `host_bytes` is 2 GiB unless a disk is the only tier named. Without a
    `weight_version`, the weights are digested at each call, so a change to them is always noticed. A model or a call
    that is not known to give the same tokens from a stored prefix runs without the cache. It owns its `manager`; any
    thread may call it.
    """

    def __init__(self, model: Any, **options: Any) -> None:
        options = manager_options(options, "PrefixCache")
        if "disk_dir" not in options or options.keys() & {"registry", "shared"}:
            options.setdefault("host_bytes", DEFAULT_HOST_BYTES)
        if not (hasattr(model, "generate") and hasattr(model, "config")):
            raise ConfigError(f"PrefixCache needs a model with generate(), not a {type(model).__name__}")
        self._model = model
        self._digests_weights = "weight_version" not in options
        self._resumer: Resumer | str
        try:
            self._resumer = Resumer(model)
            row = self._resumer.first_token
        except Exception as error:  # The model's own code may raise anything.
            self._resumer, row, options = str(error), [torch.zeros(1, 1, _PAGE_SIZE)], {}
        if self._digests_weights:
            with contextlib.suppress(ConfigError):  # Each call will say so.
                options["weight_version"] = tensors_name(model.named_parameters())
        self._pager = Pager(row, _PAGE_SIZE)
        self._lock = threading.Lock()  # The pager has one buffer.
        self._proofs: dict[object, list[str] | str] = {}
        self._adopted: set[str] = set()
        self.manager: BlockManager = open_manager(
            self._pager.layouts, model=model.config.model_type or "model", rank=0, world_size=1, **options
        )
        """Holds the blocks. Use it for `stats`, `flush`, `forget`, `clear` and `set_weight_version`."""
        self._deletions = internals_of(self.manager).deletions
        self.cached_tokens: list[int] = []
        """For each prompt of the last call, how many of its tokens came from the cache."""

    def generate(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        salt: str | None = None,
        ttl: float | None = None,
        keep: bool | int = False,
        **kwargs: Any,
    ) -> Any:
        """As `model.generate`. Calls share blocks only if their `salt` is the same.

        The blocks expire after `ttl` seconds; with 0, none is stored. `keep` protects the prompts from eviction, or so
        many of their first tokens.
        """
        terms = _CallTerms(salt or "", checked_ttl(ttl), checked_keep(keep), len(self._deletions.entries))
        if input_ids is None:
            input_ids = kwargs.pop("inputs", None)
        if input_ids is not None and not (isinstance(input_ids, Tensor) and input_ids.ndim == 2):
            raise ConfigError('input_ids must be a tensor [prompt, token]; tokenize with return_tensors="pt"')
        try:
            if isinstance(resumer := self._resumer, str):
                raise ConfigError(resumer)
            if input_ids is None or not input_ids.numel():
                raise ConfigError("there are no input_ids")
            check_call(self._model, input_ids, attention_mask, kwargs)
            state, (config, *changes) = self._proven_state(resumer, resumer.window_crossed(input_ids.shape[1], kwargs))
            if self._digests_weights:
                self.manager.set_weight_version(tensors_name(self._model.named_parameters()))
        except ConfigError as why:
            _log.warning("generating without the prefix cache: %s", why)
        else:
            mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
            return self._generate(resumer, input_ids, mask, [config, salt, *changes], state, terms, kwargs)
        self.cached_tokens = [] if input_ids is None else [0] * len(input_ids)
        masks = {} if attention_mask is None else {"attention_mask": attention_mask}
        return self._model.generate(input_ids, **masks, **kwargs)

    def adopt_old_blocks(self) -> None:
        """Also load the blocks that release 0.1 stored, while the model stays as it is now.

        Their keys do not cover buffers, attributes or the attention implementation. Call this if those are unchanged.
        """
        self._adopted.add(model_state(self._model))

    def _proven_state(self, resumer: Resumer, window: int) -> tuple[str, list[str]]:
        """The model's state, and what the keys hold of it. Each new state must first pass the proof."""
        model = self._model
        state, form = model_state(model), (model.dtype, model.device, window)
        if (state, form) not in self._proofs:
            try:
                resumer.prove(window)
            except Exception as error:
                # Another call may find the memory that this one lacked.
                if not isinstance(error, MemoryError | torch.OutOfMemoryError):
                    self._proofs[state, form] = str(error)
                raise ConfigError(str(error)) from error
            state = model_state(model)  # A model may fill tables in its first run.
            # For a model that is as its config builds it, the keys are those of blockmgr 0.1.
            config = salt_of_0_1(model)
            self._proofs[state, form] = [config] if state == state_as_built(model) else [config, state]
        if isinstance(proof := self._proofs[state, form], str):
            raise ConfigError(proof)
        return state, proof

    def _generate(
        self,
        resumer: Resumer,
        input_ids: Tensor,
        mask: Tensor,
        salt: list[Any],
        state: str,
        terms: _CallTerms,
        kwargs: Any,
    ) -> Any:
        pads = padding(mask)
        prompts = [row[pad:] for row, pad in zip(input_ids.cpu(), pads, strict=True)]
        keys = [self.manager.keys(prompt, salt=salt) for prompt in prompts]
        hits = [self._hit(chain, prompt) for chain, prompt in zip(keys, prompts, strict=True)]
        if state in self._adopted:
            old = [self._hit(self.manager.keys(prompt, salt=salt[:2]), prompt) for prompt in prompts]
            hits = [max(pair, key=len) for pair in zip(hits, old, strict=True)]
        batch = resumer.zeros(len(prompts), furthest([len(hit) * _PAGE_SIZE for hit in hits], pads))
        rows = [[tensor[row, :, pad:] for tensor in batch] for row, pad in enumerate(pads)]
        with self._lock:
            held = [self._pager.load(self.manager, hit, row) for hit, row in zip(hits, rows, strict=True)]
        self.cached_tokens = held
        output, cache = resumer.generate(input_ids, mask, batch, held, kwargs)

        batch = batch_of(cache)
        if terms.ttl == 0 or not resumer.fits(batch, cache.get_seq_length()):
            return output
        # The beams that are returned are not those left in the cache, so only their prompts can be kept.
        copies, beams = len(batch[0]) // len(prompts), option(self._model, kwargs, "num_beams") or 1
        sequences = input_ids.repeat_interleave(copies, 0) if beams > 1 else getattr(output, "sequences", output)
        length = min(cache.get_seq_length(), stable_length(self._model))
        new = []
        for row, sequence in enumerate(sequences.cpu()):
            pad, known = pads[row // copies], keys[row // copies]
            tokens = sequence[pad:length]
            chain = self.manager.keys(tokens, salt=salt, known=known[: len(tokens) // _PAGE_SIZE])
            if chain:
                keep = min(terms.keep // _PAGE_SIZE, len(known))
                new.append((chain, [tensor[row, :, pad:] for tensor in batch], keep))
        if new and self._is_still(state):
            with self._lock, self._deletions.lock:
                if not self._deletions.cover(terms.tenant, since=terms.deletions):
                    for chain, tensors, keep in new:
                        self._pager.store(self.manager, chain, tensors, ttl=terms.ttl, keep=keep, tenant=terms.tenant)
        return output

    def _hit(self, keys: list[bytes], prompt: Tensor) -> list[bytes]:
        """The last token of a prompt is always run, for its logits."""
        return keys[: self.manager.match(keys[: (len(prompt) - 1) // _PAGE_SIZE])]

    def _is_still(self, state: str) -> bool:
        """If a call changed the model, its KV is of neither state, and a hit would skip that change."""
        try:
            return model_state(self._model) == state
        except ConfigError:
            return False

    def close(self) -> None:
        """Write what is held to the disk tier, and let go of it."""
        self.manager.close()

    def __enter__(self) -> PrefixCache:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

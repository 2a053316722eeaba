"""Running a transformers model from a restored prefix, and the proof that this leaves its logits as they were."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from blockmgr.errors import ConfigError
from blockmgr.integrations.transformers.options import option
from blockmgr.integrations.transformers.paging import batch_of


class Resumer:
    """Continues prompts whose first tokens' KV is given. It owns no tensors; the threads that generate call it.

    A batch is a list of tensors [row, head, token, dim]: the keys and the values of each layer.
    """

    def __init__(self, model: Any) -> None:
        from transformers import Cache

        if model.config.is_encoder_decoder:
            raise ConfigError("the model has an encoder")
        self._model = model
        self._windows: set[int] = {getattr(layer, "sliding_window", 0) for layer in self._new_cache().layers}
        modes = [(module, module.training) for module in model.modules()]
        try:
            with torch.no_grad():
                output = model.eval()(
                    input_ids=torch.zeros(1, 1, dtype=torch.long, device=model.device), use_cache=True
                )
        finally:
            for module, training in modes:
                module.training = training
        caches = [(name, value) for name, value in output.items() if isinstance(value, Cache)]
        if not caches:
            raise ConfigError("the model returns no KV cache")
        self._argument, sample = caches[0]  # The name differs between models and releases.
        self.first_token = [tensor[0] for tensor in batch_of(sample)]

    def zeros(self, rows: int, tokens: int) -> list[Tensor]:
        return [tensor.new_zeros(rows, tensor.shape[0], tokens, tensor.shape[2]) for tensor in self.first_token]

    def fits(self, batch: Sequence[Tensor], tokens: int) -> bool:
        """Whether every layer holds all the tokens, in the form that it had when the cache was made."""
        found = [(tensor.dtype, tensor.device, *tensor.shape[1:]) for tensor in batch]
        return found == [(one.dtype, one.device, one.shape[0], tokens, one.shape[2]) for one in self.first_token]

    def generate(
        self, input_ids: Tensor, mask: Tensor, batch: Sequence[Tensor], held: Sequence[int], kwargs: dict[str, Any]
    ) -> tuple[Any, Any]:
        """The output and the cache. After its padding, each row of `batch` has the KV of `held` tokens."""
        pads = padding(mask)
        column = furthest(held, pads)
        for row, (pad, count) in enumerate(zip(pads, held, strict=True)):
            if pad + count < column:
                self._catch_up(input_ids[row, pad:column], [tensor[row, :, pad:] for tensor in batch], count)
        cache = self._cache_of([tensor[:, :, :column] for tensor in batch])
        copies = max(option(self._model, kwargs, name) or 1 for name in ("num_beams", "num_return_sequences"))
        if copies > 1:
            cache.batch_repeat_interleave(copies)
        ours = {self._argument: cache, "cache_implementation": None, "use_cache": True}
        return self._model.generate(input_ids, attention_mask=mask, **kwargs | ours), cache

    def window_crossed(self, tokens: int, kwargs: dict[str, Any]) -> int:
        """The widest sliding window that a call may outgrow, or 0. Some models apply it in their cache alone."""
        new, total = (option(self._model, kwargs, name) for name in ("max_new_tokens", "max_length"))
        longest = tokens + new if new else max(total or 0, tokens + 20)
        return max((window for window in self._windows if window <= longest), default=0)

    def prove(self, window: int) -> None:
        """Raises unless the KV of one call gives another the logits that `generate` alone gives it.

        The prefix is longer than `window`. The second call has other tokens after it, padding before it, and a
        row with no hit beside it.
        """
        model, held = self._model, window + 16
        vocabulary = min(model.config.get_text_config(decoder=True).vocab_size, 1000)
        ids = (torch.arange(2 * (held + 8), device=model.device).view(2, -1) * 37 + 11) % (vocabulary - 4) + 4
        mask, chosen = torch.ones_like(ids), int(ids[0, 0])
        run: dict[str, Any] = {"max_new_tokens": 3, "do_sample": False, "num_beams": 1, "num_return_sequences": 1}
        run |= dict.fromkeys(("eos_token_id", "stop_strings", "max_time", "min_length", "min_new_tokens"))
        run |= {"return_dict_in_generate": True, "output_logits": True}
        run["prefix_allowed_tokens_fn"] = lambda *_: [chosen]  # So that a close choice cannot part the two runs.

        first, cache = self.generate(ids[:1, : held - 2], mask[:1, : held - 2], self.zeros(1, 0), [0], run)
        if not self.fits(batch_of(cache), held):
            raise ConfigError("the model's KV has changed its shape, dtype or device, or does not hold every token")
        ids[0, 3 : 3 + held], mask[0, :3], batch = first.sequences[0, :held], 0, self.zeros(2, 3 + held)
        for tensor, computed in zip(batch, batch_of(cache), strict=True):
            tensor[0, :, 3:] = computed[0]
        outputs = self.generate(ids, mask, batch, [held, 0], run)[0], model.generate(ids, attention_mask=mask, **run)
        got, expected = (torch.stack(output.logits).nan_to_num(neginf=0).double() for output in outputs)
        tf32 = ids.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
        exact = batch[0].element_size() >= 4 and not tf32
        errors = (got - expected).norm(dim=-1) / expected.norm(dim=-1)  # [step, row]
        # In 16 bits, rounding alone moves logits by a few percent, and by more where it sends a token to other experts.
        error = float((errors if exact else errors.median(dim=0).values).max())
        if not error <= (3e-4 if exact else 0.1):
            raise ConfigError(f"a restored prefix changes the model's logits by {error:.2%}")

    def _catch_up(self, tokens: Tensor, row: Sequence[Tensor], held: int) -> None:
        """Compute what a row lacks, alone, so that its miss does not undo the hits of the others."""
        cache = self._cache_of([tensor[None, :, :held] for tensor in row])
        arguments = {self._argument: cache, "use_cache": True}
        if self._model._supports_logits_to_keep():
            arguments["logits_to_keep"] = 1
        with torch.no_grad():
            self._model(input_ids=tokens[None, held:].to(self._model.device), **arguments)
        for tensor, computed in zip(row, batch_of(cache), strict=True):
            tensor[:, held : len(tokens)] = computed[0, :, held:]

    def _cache_of(self, batch: Sequence[Tensor]) -> Any:
        # A vision model keeps the offset of its last prompt's positions, and renews it only if the cache is empty.
        for module in self._model.modules():
            if "rope_deltas" in vars(module):
                module.rope_deltas = None
        cache = self._new_cache()
        if batch[0].shape[2]:
            for layer in range(len(batch) // 2):
                cache.update(batch[2 * layer], batch[2 * layer + 1], layer)
        return cache

    def _new_cache(self) -> Any:
        """An empty cache whose sliding layers keep the tokens that leave their window, to be stored."""
        from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

        cache = DynamicCache(config=self._model.config)
        for layer in cache.layers:
            if type(layer) is DynamicSlidingWindowLayer:
                layer.activate_past_recording()
            elif type(layer) is not DynamicLayer:
                raise ConfigError(f"the model has a {type(layer).__name__}, not only full or sliding-window attention")
        return cache


def padding(mask: Tensor) -> list[int]:
    return (mask == 0).sum(1).tolist()


def furthest(hits: Sequence[int], pads: Sequence[int]) -> int:
    """The column where the furthest hit ends."""
    return max((pad + hit for hit, pad in zip(hits, pads, strict=True) if hit), default=0)

"""The scheduler's part in handing a prompt from a prefill server to a decode server.

The prefiller's reply has a ticket in its `kv_transfer_params`, which a proxy copies to the decoder's request. A client
can write anything there, so a ticket names no address and no block, and is good only for its own prompt.
"""

from __future__ import annotations

import base64
import hashlib
import logging
import secrets
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys
from vllm.v1.core.sched.interface import PauseState

from blockmgr.cache.tiers.peer.handoff import BlockSpan
from blockmgr.cache.tiers.peer.messages import ManagerId
from blockmgr.errors import FormatError
from blockmgr.integrations.vllm.groups import GroupRule, group_rules
from blockmgr.integrations.vllm.metadata import HandOffJob, LoadJob, StepMetadata
from blockmgr.runtime import rpc

_log = logging.getLogger(__name__)

# The only key that is ours. A MultiConnector ends the engine if two of its connectors return the same one, and so does
# a NixlConnector that is given `do_remote_prefill` without its own fields.
_FIELD = "blockmgr"
_MAX_TICKET_CHARACTERS = 1 << 16
_HASH_BYTES = 13  # The rest of a key counts how often this engine has had the weights.


class HandOffTicket(NamedTuple):
    """The first so many `tokens` of a prompt are lent under the `secret` by the prefiller's `ranks`."""

    version: Literal[2]
    secret: Annotated[bytes, rpc.Max(16)]
    name: Annotated[bytes, rpc.Max(32)]
    tokens: int
    ranks: list[ManagerId]


class Cause(NamedTuple):
    """What decides a request's KV and is not in the request. That is known for its first so many `tokens`."""

    weights: bytes
    adapter: str | None
    tags: bytes
    media: Sequence[tuple[int, str | None]]
    tokens: int


class _HeldBlocks(NamedTuple):
    """Blocks that vLLM may not reuse until so many `workers` have let go. A `spare` one may never be fetched."""

    blocks: list[Any]
    workers: int
    spare: bool


def _by_proxy(request: Any) -> bool:
    """Whether a request for a prefill has the fields that proxies send.

    Callers that send `do_remote_decode` alone may not pass the ticket on, and count on the prefiller's tiers.
    """
    params = _params(request)
    return bool(params.get("do_remote_decode")) and not params.keys().isdisjoint(("do_remote_prefill", "remote_host"))


class HandOffs:
    """Owns references to the blocks that are lent, and its requests' tickets. vLLM's scheduler thread calls it."""

    def __init__(self, scheduler: Any, ranks: Sequence[ManagerId | None]) -> None:
        rules = group_rules(scheduler.vllm_config, scheduler.kv_cache_config)
        self._scheduler, self._rules, self._pool = scheduler, rules, scheduler.kv_cache_manager.block_pool
        # A state is overwritten in place, and some groups hold what a partial block lacks. Those go by the tiers.
        whole = len(rules) == len(scheduler.kv_cache_config.kv_cache_groups)
        takes_part = whole and all(ranks) and not any(rule.state for rule in rules.values())
        self._ranks = list(filter(None, ranks)) if takes_part else []
        self._lookahead: int = scheduler.vllm_config.num_prefill_lookahead_tokens
        self._loans: dict[bytes, _HeldBlocks] = {}
        self._issued: dict[str, HandOffTicket] = {}
        self._brought: dict[str, HandOffTicket | None] = {}
        self._offered: dict[str, tuple[int, Cause]] = {}  # Where the load would start, and what the ticket fits.
        self._loading: set[str] = set()
        self._recalled: list[bytes] = []
        self._done_with: list[HandOffTicket] = []

    @property
    def has_work(self) -> bool:
        """Only a step hears that a loan has ended. A pause does not wait for that."""
        return bool(self._done_with or (self._loans and self._scheduler.pause_state == PauseState.UNPAUSED))

    @property
    def lends(self) -> bool:
        return bool(self._loans)

    def add_to(self, metadata: StepMetadata) -> None:
        metadata.recalled, self._recalled = self._recalled, []
        metadata.given_back, self._done_with = [(each.secret, each.ranks) for each in self._done_with], []

    def finished(self, request: Any) -> dict[str, str] | None:
        """The `kv_transfer_params` of its reply."""
        self._ticket(request)
        self._give_back(request.request_id)
        del self._brought[request.request_id]
        if (ticket := self._issued.pop(request.request_id, None)) is None:
            return None
        if request.status.name in ("FINISHED_LENGTH_CAPPED", "FINISHED_STOPPED") and ticket.secret in self._loans:
            return {_FIELD: base64.b64encode(rpc.encode(ticket)).decode()}
        self._recalled.append(ticket.secret)
        return None

    # As a prefiller.

    def needs_stores(self, request: Any, only_prefills: bool) -> bool:
        """Whether a decoder may look for the request's blocks in the tiers as soon as it is answered."""
        prefills = only_prefills or _params(request).get("do_remote_decode")
        return bool(prefills) and not (self._ranks and _by_proxy(request))

    def is_due(self, request: Any, scheduled: int) -> bool:
        """Whether this step ends a prompt that is to be lent. The workers hear of the loan before a client."""
        return bool(
            request.kv_transfer_params
            and self._ranks
            and _params(request).get("do_remote_decode")
            and request.num_computed_tokens + scheduled >= request.num_prompt_tokens
            and request.request_id not in self._issued
        )

    def lend(self, request: Any, cause: Cause) -> list[HandOffJob]:
        # The decoder runs the last token for its logits, and those that a drafter looks ahead to.
        if not 0 < (tokens := request.num_prompt_tokens - max(self._lookahead, 1)) <= cause.tokens:
            return []
        tables = self._scheduler.kv_cache_manager.get_blocks(request.request_id).blocks
        places = {group: _needed(rule, 0, tokens) for group, rule in self._rules.items()}
        blocks = [tables[group][place] for group in places for place in places[group]]
        if any(block.is_null for block in blocks):
            return []
        self._pool.touch(blocks)
        ticket = HandOffTicket(2, secrets.token_bytes(16), self._name(request, tokens, cause), tokens, self._ranks)
        self._issued[request.request_id] = ticket
        self._loans[ticket.secret] = _HeldBlocks(blocks, len(self._ranks), not _by_proxy(request))
        runs = {group: _run(tables[group], own) for group, own in places.items()}
        return [HandOffJob(ticket.secret, ticket.name, [], cause.weights, runs)]

    def make_room(self, request: Any) -> None:
        """Spare loans give way to a request that may lack blocks."""
        if self._loans:
            blocks = sum(request.num_tokens // rule.block_tokens + 1 for rule in self._rules.values())
            if self._pool.get_num_free_blocks() < 2 * blocks:
                self._recalled += [secret for secret, loan in self._loans.items() if loan.spare]

    def ended(self, workers: Mapping[bytes, int]) -> None:
        """So many workers have let go of each loan. The others then need not wait to hear from the decoder."""
        for secret in workers.keys() & self._loans.keys():
            loan = self._loans[secret]
            self._loans[secret] = loan._replace(workers=loan.workers - workers[secret])
            if loan.workers > workers[secret]:
                self._recalled.append(secret)
            else:
                self._pool.free_blocks(reversed(self._loans.pop(secret).blocks))

    def revoked(self) -> None:
        """All workers have let go of all loans."""
        self.ended({secret: loan.workers for secret, loan in self._loans.items()})

    # As a decoder.

    def match(self, request: Any, computed: int, cause: Cause) -> int:
        """How many tokens after the first `computed` its ticket is good for."""
        name = request.request_id
        if (ticket := self._ticket(request)) is None:
            return 0
        limit = min(request.num_prompt_tokens - max(self._lookahead, 1), cause.tokens)
        _, checked = self._offered.pop(name, (0, None))
        if checked != cause and not (
            0 < ticket.tokens <= limit and ticket.name == self._name(request, ticket.tokens, cause)
        ):
            _log.warning(
                "a request's hand-off is not used, since the prefiller had another prompt, weights or settings"
            )
            self._give_back(name)
            return 0
        if computed >= ticket.tokens or any(computed % rule.block_tokens for rule in self._rules.values()):
            return 0
        self._offered[name] = computed, cause
        return ticket.tokens - computed

    def allocated(self, request: Any, blocks: Any, tokens: int, keys: Sequence[bytes]) -> LoadJob | None:
        """The load of what `match` offered. `keys` name its full blocks, in case the hand-off fails."""
        name = request.request_id
        if (ticket := self._ticket(request)) is None or not tokens or name not in self._offered:
            self._give_back(name)
            return None
        start, cause = self._offered.pop(name)
        self._loading.add(name)
        ids, zeroed, runs = {}, {}, {}
        for group, rule in self._rules.items():
            table, places = blocks.blocks[group], _needed(rule, start, start + tokens)
            ids[group] = [
                None if each.is_null else each.block_id for each in table[start // rule.block_tokens : places.stop]
            ]
            zeroed[group] = [block for block in ids[group][: -len(places)] if block is not None]
            runs[group] = _run(table, places)
        # The key of the weights, which no tier has, stands for the partial block.
        count = max(map(len, ids.values()))
        keys = [*keys, *[cause.weights] * (count - len(keys))][:count]
        job = HandOffJob(ticket.secret, ticket.name, ticket.ranks, cause.weights, runs)
        return LoadJob(name, keys, ids, zeroed, handoff=job)

    def is_loading(self, request: str) -> bool:
        return request in self._loading

    def loaded(self, requests: set[str]) -> None:
        for name in requests & self._loading:
            self._give_back(name)

    def _ticket(self, request: Any) -> HandOffTicket | None:
        if request.request_id not in self._brought:
            text = _params(request).get(_FIELD) if self._ranks else None
            self._brought[request.request_id] = None if text is None else _parsed(text)
        return self._brought[request.request_id]

    def _give_back(self, name: str) -> None:
        self._offered.pop(name, None)
        self._loading.discard(name)
        if (ticket := self._brought.get(name)) is not None:
            self._done_with.append(ticket)
            self._brought[name] = None

    def _name(self, request: Any, tokens: int, cause: Cause) -> bytes:
        """vLLM's extra keys cover the salt, prompt embeddings, and where the media stand."""
        end = tokens + self._lookahead
        extra, _ = generate_block_hash_extra_keys(request, 0, end, 0)
        media = [item for item in cause.media if item[0] < end]
        facts = cause.weights[:_HASH_BYTES], cause.adapter, cause.tags, media, extra, list(request.all_token_ids[:end])
        return hashlib.sha256(ascii(facts).encode()).digest()


def _params(request: Any) -> Mapping[str, Any]:
    return request.kv_transfer_params if isinstance(request.kv_transfer_params, dict) else {}


def _parsed(text: object) -> HandOffTicket | None:
    try:
        if not isinstance(text, str) or len(text) > _MAX_TICKET_CHARACTERS:
            raise ValueError(f"it is not a text of up to {_MAX_TICKET_CHARACTERS:,} characters")
        return rpc.decode(HandOffTicket, base64.b64decode(text, validate=True))
    except (ValueError, FormatError) as error:
        _log.warning("kv_transfer_params[%r] is ignored (%s); pass on the prefiller's unchanged", _FIELD, error)
        return None


def _needed(rule: GroupRule, start: int, end: int) -> range:
    """The places of the blocks from the token `start` on that the token `end` attends to, and at least the last."""
    if rule.window is not None:
        start = max(start, end - max(rule.window - 1, 1))
    return range(start // rule.block_tokens, -(-end // rule.block_tokens))


def _run(table: Sequence[Any], places: range) -> BlockSpan:
    return BlockSpan(places.start, [table[place].block_id for place in places])

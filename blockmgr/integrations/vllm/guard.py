"""The engine core's part in a refit. It keeps the server's answers right, whichever routes a client calls or skips."""

from __future__ import annotations

import logging
from typing import Any

from vllm.v1.core.sched.interface import PauseState

from blockmgr.errors import BlockmgrError, RefitError
from blockmgr.integrations.vllm.media import resend_media
from blockmgr.integrations.vllm.tickets import HALF_WRITTEN

_log = logging.getLogger(__name__)


def call_workers(core: Any, method: str, *call: Any) -> list[None]:
    """Stands in for the core's `collective_rpc` of "init_weight_transfer_engine" and "update_weights"."""
    workers, updates = core.model_executor, method == "update_weights"
    # vLLM would go on serving the old KV. Our connector ends it by itself, and keeps it if the update is refused.
    if updates and "BlockmgrConnector" not in repr(core.vllm_config.kv_transfer_config):
        resend_media(core)
        if not core.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
            workers.collective_rpc("finish_weight_update")
            raise RefitError("the server's KV connector cannot empty its cache now; try again")
        core.reset_encoder_cache()
    try:
        errors = workers.collective_rpc(_attempt, args=(method, *call))
    finally:  # Also after Ctrl-C, in an engine that runs in its caller's process.
        half_written = updates and _hold_if_half_written(core)
    if (error := next(filter(None, errors), None)) is None:
        return [None] * len(errors)
    if updates and not half_written:
        # From vLLM 0.35, the server reports that it is not ready until an update has been finished.
        workers.collective_rpc("start_weight_update")
        workers.collective_rpc("finish_weight_update")
    raise RefitError(f"{HALF_WRITTEN}: {error}" if half_written else error)


def _attempt(worker: Any, method: str, args: Any, kwargs: Any) -> str | None:
    """An error is returned: vLLM would stop reading the workers' replies at the first one, and be out of step."""
    try:
        getattr(worker, method)(*args, **kwargs or {})
    except BlockmgrError as error:
        return str(error)
    except Exception as error:
        _log.exception("%s failed", method)
        return repr(error)
    return None


def _hold_if_half_written(core: Any) -> bool:
    """Keep the scheduler paused for as long as the weights are not whole."""
    half_written = any(core.model_executor.collective_rpc(_is_half_written))
    vars(core.scheduler).pop("set_pause_state", None)
    if half_written:
        core.scheduler.set_pause_state(PauseState.PAUSED_ALL)
        core.scheduler.set_pause_state = _stay_paused
    return half_written


def _is_half_written(worker: Any) -> bool:
    return bool(worker.weight_transfer_engine.half_written)


def _stay_paused(state: PauseState) -> None:
    if state != PauseState.PAUSED_ALL:
        raise RefitError(f"{HALF_WRITTEN}, so the server stays paused; refit the whole model first")

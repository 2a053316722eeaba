"""`--load-format blockmgr`: a server starts on the newest version, from its trainer or from servers that have it.

The version is installed as the last step of the start, by the worker's own update routes. So it is as new as it can
be when the server reports healthy, and has the name that a refit gives it.
"""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any

from vllm.distributed import get_world_group
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from blockmgr.errors import ConfigError, RefitError
from blockmgr.integrations.vllm import startup
from blockmgr.integrations.vllm.receiver import InitInfo, WeightReceiver
from blockmgr.weights.discovery import ModelDirectory
from blockmgr.weights.search import newest

_log = logging.getLogger(__name__)
_OPTIONS = "blockmgr_start"  # On the worker, since vLLM's own loader refuses options that it does not know.


class PlaceholderLoader(DummyModelLoader):
    """Fills the weights with values that vLLM can profile and warm up on."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(replace(load_config, load_format="dummy"))


def choose_source(worker: Any) -> None:
    """Before the model loads. Its files are read unless a version is on offer that replaces all that they hold."""
    config, load = worker.vllm_config, worker.vllm_config.load_config
    startup.check_version()
    startup.log_as_vllm_does()
    if getattr(config.weight_transfer_config, "backend", None) != "blockmgr":
        raise ConfigError("""--load-format blockmgr needs --weight-transfer-config '{"backend": "blockmgr"}' too""")
    info = WeightReceiver.parse_init_info(load.model_loader_extra_config, "--model-loader-extra-config")
    setattr(worker, _OPTIONS, info)
    load.model_loader_extra_config = {}
    keeps_scales = config.model_config.quantization is not None  # Of activations, which no trainer has.
    if info.partial or config.speculative_config is not None or keeps_scales or not _is_offered(info):
        load.load_format = "auto"
    else:
        register_model_loader("blockmgr")(PlaceholderLoader)


def catch_up(worker: Any) -> str | None:
    """The label of the version that the worker now has, or None if it keeps its checkpoint."""
    if (info := getattr(worker, _OPTIONS, None)) is None:
        return None
    if not _is_offered(info):
        if worker.vllm_config.load_config.load_format == "blockmgr":
            raise RefitError(f"all that had {info.model!r} have gone since this server began; start it again")
        _log.warning("nobody has a version of %r, so the server starts on its checkpoint", info.model)
        return None
    engine = worker.weight_transfer_engine
    engine.init_transfer_engine(replace(info, ticket=""))
    worker.start_weight_update()
    worker.update_weights({})
    worker.finish_weight_update()
    if engine.version is None:
        raise RefitError(f"{info.model!r} is an adapter alone; start without --load-format blockmgr, and then refit")
    _log.info("the server starts on version %r of %r", engine.version, info.model)
    return str(engine.version)


def _is_offered(info: InitInfo) -> bool:
    """One rank looks, so that all do the same. A version that was named is waited for."""
    world, found = get_world_group(), info.version is not None
    if not found and not world.rank_in_group:
        directory = ModelDirectory(info.registry, info.model)
        with directory.registry:
            found = newest(directory) is not None
    return bool(world.broadcast_object(found))

"""The storage backend as SGLang's factory makes it, over its real host pools, updaters and controller."""

import dataclasses
import hashlib
import itertools
import json
import os
import queue
import shutil
import subprocess
import sys
import threading
from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import psutil
import pytest
import torch

import blockmgr.integrations.sglang
from blockmgr import BlockIdError, BlockManager, ConfigError, LayoutError, UnavailableError
from blockmgr.cache.tiers.disk.survey import survey
from blockmgr.cli.inspect import describe
from blockmgr.cli.main import main
from blockmgr.integrations.sglang import hooks
from blockmgr.integrations.sglang import server as backend_server
from blockmgr.integrations.sglang.claims import Claims
from blockmgr.integrations.terms import RequestTerms
from tests.blockmgr.weights.hub import download
from tests.damage import block_files, flip_a_bit
from tests.engines.sglang_parts import OLD, PAGE, MLATokenToKVPoolHost, mamba, mha, mla, srt

runtime_context, storage = srt("runtime_context"), srt("mem_cache.hicache_storage")
offloading, decoding = srt("disaggregation.decode_kvcache_offload_manager"), srt("disaggregation.decode_hicache_mixin")
PoolName, PoolTransfer = storage.PoolName, storage.PoolTransfer
BACKEND = {"backend_name": "blockmgr", "module_path": "blockmgr.integrations.sglang", "class_name": "BlockmgrStorage"}
MEMORY = psutil.virtual_memory().total
KEYS = [hashlib.sha256(bytes([page])).hexdigest() for page in range(6)]


def filled(pool, seed):
    torch.manual_seed(seed)
    for buffer in getattr(pool, "get_hybrid_pool_buffer", lambda: [pool.kv_buffer])():
        buffer.view(torch.uint8).random_(1, 256)
    return pool


def slots(pool, pages):
    return (torch.tensor(pages)[:, None] * pool.page_size + torch.arange(pool.page_size)).flatten()


def contents(pool):
    """Every page, as SGLang itself reads it."""
    starts = range(0, pool.size, pool.page_size)
    return [pool.get_data_page(start).view(torch.uint8).numpy().tobytes() for start in starts]


@pytest.fixture
def attach(tmp_path, llama, monkeypatch):
    """Makes a backend by the calls that SGLang's controller makes."""
    backends = []
    monkeypatch.setattr(hooks, "_writes", 0)
    monkeypatch.setattr(backend_server, "_before_loading", {})

    def attach(pool, others=None, rank=0, ranks=1, stage=(0, 1), **options):
        flag = BACKEND | {"disk_dir": str(tmp_path), "disk_bytes": "2MiB", "file_storage_path": "unused"} | options
        is_mla = isinstance(pool, MLATokenToKVPoolHost)
        config = storage.HiCacheStorageConfig(rank, ranks, *stage, 0, 1, is_mla, False, True, llama, extra_config=flag)
        backend = srt("mem_cache.storage").StorageBackendFactory.create_backend("dynamic", config, pool)
        backends.append(backend)
        backend.register_mem_pool_host(pool)
        for name, other in ({PoolName.KV: pool} | (others or {})).items():
            backend.register_mem_host_pool_v2(other, name)
        if not OLD:
            backend.on_host_pools_registered()
        assert flag["interface_v1"]
        return backend

    yield attach
    for backend in backends:
        backend.close()


@pytest.mark.parametrize(
    ("make", "layout"),
    [
        *((mha, layout) for layout in ("layer_first", "page_first", "page_first_direct", "page_head")),
        *([] if OLD else [(mha, "page_unified")]),
        *((mla, layout) for layout in ("layer_first", "page_first", "page_first_direct")),
    ],
)
def test_pages_come_back_after_a_restart_and_no_others_change(attach, make, layout):
    source, target = filled(make(layout), 0), filled(make(layout), 1)
    old, new, expected = [7, 0, 3, 31, 4, 5], [2, 30, 9, 8, 0, 11], contents(target)
    backend = attach(source)
    assert backend.batch_exists(KEYS) == 0
    assert backend.batch_set_v1(KEYS, slots(source, old)) == [True] * 6
    backend.close()

    backend = attach(target)
    assert backend.batch_exists([*KEYS, "0" * 64]) == 6
    assert backend.batch_get_v1(KEYS, slots(target, new)) == [True] * 6
    for here, there in zip(new, old, strict=True):
        expected[here] = contents(source)[there]
    assert contents(target) == expected


def test_a_chain_is_stored_in_batches_and_read_from_its_middle(attach):
    source, target = filled(mha(), 0), mha()
    backend = attach(source)
    for first in (0, 3):
        before = storage.HiCacheStorageExtraInfo(prefix_keys=KEYS[:first])
        assert all(backend.batch_set_v1(KEYS[first : first + 3], slots(source, range(first, first + 3)), before))
    backend.close()
    assert attach(target).batch_get_v1([*KEYS[2:], "0" * 64], slots(target, range(2, 7))) == [True] * 4 + [False]
    assert contents(target)[2:6] == contents(source)[2:6]


def test_pages_of_bfloat16_are_packed_and_shown_as_such(attach, tmp_path):
    backend = attach(mha())
    assert backend.batch_exists(KEYS) == 0
    backend.close()
    (row,) = map(describe, survey(str(next(tmp_path.rglob("rank-0")))))
    assert (row["dtype"], row["packed"]) == ("bfloat16", True)


def test_a_corrupt_page_ends_the_hit(attach, tmp_path):
    pool = filled(mha(), 0)
    backend = attach(pool)
    backend.batch_set_v1(KEYS, slots(pool, range(6)))
    backend.close()
    flip_a_bit(*block_files(tmp_path), 0.6)
    backend = attach(pool)
    assert backend.batch_get_v1(KEYS, slots(pool, range(10, 16))) == [True] * 3 + [False] * 3
    assert backend.batch_exists(KEYS) == 3


def test_a_hybrid_hit_ends_where_its_state_was_kept(attach):
    pool, states = filled(mha(), 0), filled(mamba(), 1)
    backend = attach(pool, {PoolName.MAMBA: states})
    backend.batch_set_v1(KEYS[:5], slots(pool, range(5)))
    kept = PoolTransfer(PoolName.MAMBA, slots(states, [4, 6, 7]), keys=[KEYS[1], KEYS[3], KEYS[5]])
    assert backend.batch_set_v2([kept]) == {"mamba": [True] * 3}

    last = PoolTransfer(
        PoolName.MAMBA, slots(states, [0]), keys=[KEYS[3]], hit_policy=storage.PoolHitPolicy.TRAILING_PAGES
    )
    hit = backend.batch_exists_v2(KEYS, [last])
    assert (hit.kv_hit_pages, hit.restorable_prefix_pages) == (4, [2, 4])
    assert backend.batch_exists_v2(KEYS, [PoolTransfer(PoolName.MAMBA)]).kv_hit_pages == 0
    assert backend.batch_get_v2([last]) == {"mamba": [True]}
    assert contents(states)[0] == contents(states)[6]


def test_ranks_layouts_and_weights_keep_apart(attach):
    pool = filled(mha(), 0)
    backend = attach(pool, ranks=2)
    backend.batch_set_v1(KEYS, slots(pool, range(6)))
    assert attach(pool, rank=1, ranks=2).batch_exists(KEYS) == 0
    backend.close()
    for other, options, hit in [(pool, {}, 6), (mha("page_head"), {}, 0), (pool, {"weight_version": "tuned"}, 0)]:
        backend = attach(other, ranks=2, **options)
        assert backend.batch_exists(KEYS) == hit
        backend.close()


def by_head(pool):
    """Every page's heads, as bytes [page, head, ...], from the pages that SGLang itself hands out."""
    pages = torch.stack([pool.get_data_page(start, flat=False) for start in range(0, 6 * PAGE, PAGE)])
    return pages.view(torch.uint8).movedim(3 if pool.layout == "page_head" else -2, 1)


@pytest.mark.parametrize("layout", ["layer_first", "page_first", "page_first_direct", "page_head"])
def test_pages_come_from_a_server_of_another_tp_size(attach, tmp_path, layout):
    halves, whole, quarter = [filled(mha(layout), seed) for seed in (0, 1)], mha(layout, heads=4), mha(layout, heads=1)
    peers = {"registry": str(tmp_path / "registry")}
    for rank, half in enumerate(halves):
        assert all(attach(half, rank=rank, ranks=2, **peers).batch_set_v1(KEYS, slots(half, range(6))))
    assert all(attach(whole, **peers).batch_get_v1(KEYS, slots(whole, range(6))))
    assert all(attach(quarter, rank=2, ranks=4, **peers).batch_get_v1(KEYS, slots(quarter, range(6))))
    assert torch.equal(by_head(whole), torch.cat(list(map(by_head, halves)), 1))
    assert torch.equal(by_head(quarter), by_head(whole)[:, 2:3])


def test_ranks_with_equal_pages_serve_any_rank(attach, server, tmp_path, monkeypatch):
    peers = {"registry": str(tmp_path / "registry")}
    source, target = filled(mla("page_first"), 0), mla("page_first")
    assert all(attach(source, rank=3, ranks=4, **peers).batch_set_v1(KEYS, slots(source, range(6))))
    assert all(attach(target, **peers).batch_get_v1(KEYS, slots(target, range(6))))
    assert contents(target)[:6] == contents(source)[:6]

    model = SimpleNamespace(get_total_num_kv_heads=lambda: 2)
    monkeypatch.setattr(srt("arg_groups.model_override_base"), "model_config_of", lambda _: model)
    source = filled(mha(heads=1), 0)
    with server():
        assert all(attach(source, rank=3, ranks=4, **peers).batch_set_v1(KEYS, slots(source, range(6))))
        assert [attach(source, rank=rank, ranks=2, **peers).batch_exists(KEYS) for rank in (0, 1)] == [0, 6]


def by_layer(pool):
    """Every page's layers, as bytes [page, layer, ...], from the pages that SGLang itself hands out."""
    pages = torch.stack([pool.get_data_page(start, flat=False) for start in range(0, 6 * PAGE, PAGE)])
    axis = {"layer_first": -4, "page_first": -3, "page_first_direct": -4, "page_head": -2}[pool.layout]
    return pages.view(torch.uint8).movedim(axis, 1)


@pytest.mark.parametrize(
    ("make", "layout"),
    [*itertools.product((mha, mla), ("layer_first", "page_first", "page_first_direct")), (mha, "page_head")],
)
def test_pages_come_from_a_server_with_other_stages(attach, server, tmp_path, monkeypatch, make, layout):
    model = SimpleNamespace(num_hidden_layers=3)
    monkeypatch.setattr(srt("arg_groups.model_override_base"), "model_config_of", lambda _: model)
    store = {"disk_dir": None, "disk_bytes": None, "shared": str(tmp_path), "shared_bytes": "64MiB"}
    stages = [filled(make(layout, layers=layers), layers.start) for layers in (range(1), range(1, 3))]
    whole, last, sparse = make(layout), make(layout, layers=range(2, 3)), make(layout, layers=range(1, 2))
    with server():
        for number, pool in enumerate(stages):
            stored(attach(pool, stage=(number, 2), **store), pool).close()
        assert all(attach(whole, **store).batch_get_v1(KEYS, slots(whole, range(6))))
        assert all(attach(last, stage=(2, 3), **store).batch_get_v1(KEYS, slots(last, range(6))))
        # It has one layer for a stage of two, as a hybrid model's has, and that could be either.
        assert attach(sparse, stage=(1, 2), **store).batch_exists(KEYS) == 0
    assert torch.equal(by_layer(whole), torch.cat(list(map(by_layer, stages)), 1))
    assert torch.equal(by_layer(last), by_layer(whole)[:, 2:])


@pytest.mark.parametrize("settings", [{}, {"quantization": "fp8"}], ids=["some layers", "by rank"])
def test_a_stage_that_was_given_other_layers_misses(attach, server, monkeypatch, settings):
    model = SimpleNamespace(num_hidden_layers=12)
    monkeypatch.setattr(srt("arg_groups.model_override_base"), "model_config_of", lambda _: model)
    hits = []
    with server(**settings):
        for partition in ("3,4,5", "3,4,5", "5,4,3"):
            monkeypatch.setenv("SGLANG_PP_LAYER_PARTITION", partition)
            pool = filled(mha(), 0)  # A hybrid model's pools count their layers from 0 in every stage.
            hits.append((backend := attach(pool, stage=(1, 3))).batch_exists(KEYS))
            stored(backend, pool).close()
    assert hits == [0, 6, 0]


def test_a_directory_whose_keys_cover_the_split_still_hits(attach, monkeypatch):
    pool = filled(mha(), 0)
    with monkeypatch.context() as patch:
        patch.setattr("blockmgr.integrations.sglang.storage.placed_groups", lambda *_: None)
        backend = attach(pool, ranks=2)
        assert all(backend.batch_set_v1(KEYS, slots(pool, range(6))))
        backend.close()
    assert attach(pool, ranks=2).batch_exists(KEYS) == 6


@pytest.fixture
def server(llama, monkeypatch):
    """Publishes a server's settings, as its scheduler does."""
    # The defaults of particular models import packages that this environment lacks.
    for name in ("model_overrides", "pipeline"):
        monkeypatch.setitem(sys.modules, f"sglang.srt.arg_groups.{name}", MagicMock())

    @contextmanager
    def server(replica=None, **settings):
        published = runtime_context.get_context().override_server_args(**{"model_path": llama} | settings)
        with published, runtime_context.get_parallel().override(dp_rank=replica):
            yield

    return server


def update(how):
    """By the calls that SGLang's scheduler makes."""
    context = runtime_context.get_context()
    if how == "new weight version":
        context.override("scheduler.weight_version", weight_version="2")
    else:
        context.override("model_runner.update_model_fields", model_path=context.config_leaf("model_path"))


class Model(torch.nn.Linear):
    def load_weights(self, tensors):
        for name, tensor in tensors:
            getattr(self, name).data.copy_(tensor)


@pytest.fixture
def scheduler(monkeypatch):
    """SGLang's handlers of weight updates around one layer, each bound at the start, as its scheduler binds them."""
    runners = srt("model_executor.model_runner_components.weight_updater")
    handlers = srt("managers.scheduler_components.weight_updater")
    for name in ("control_request_barrier", "get_parallel"):
        monkeypatch.setattr(handlers, name, MagicMock(), raising=False)
    monkeypatch.setattr(handlers, "control_request_all_gather_object", lambda mine: [mine], raising=False)
    monkeypatch.setattr(torch.distributed, "barrier", Mock())
    monkeypatch.setattr(runners, "get_parallel", MagicMock(), raising=False)
    monkeypatch.setattr(runners, "_engine_rank", lambda: 0, raising=False)
    monkeypatch.setattr(runners, "monkey_patch_torch_reductions", Mock())

    def made(kind, **given):
        needed = [each.name for each in dataclasses.fields(kind) if each.init and each.default is each.default_factory]
        return kind(**{name: MagicMock() for name in needed} | given)

    def scheduler(pool):
        model, worker = Model(2, 2), MagicMock()
        updater = made(runners.WeightUpdater, tp_rank=0, device="cpu", get_model=lambda: model)
        worker.model_runner = SimpleNamespace(weight_updater=updater, model=model, device="cpu")
        worker.weight_update_runners.return_value = [("target", worker.model_runner)]
        worker.deserialize_own_rank.return_value = [("weight", torch.ones(2, 2))]
        monkeypatch.setattr(
            type(updater), "receive_weights_from_distributed", Mock(return_value=[("weight", torch.ones(2, 2))])
        )
        manager = made(
            handlers.SchedulerWeightUpdaterManager,
            tp_worker=worker,
            draft_worker=None,
            scheduler=MagicMock(),
            flush_cache=lambda **_: pool.clear() or True,
        )
        return model, {name: getattr(manager, name) for name in dir(type(manager)) if hasattr(manager, name)}

    return scheduler


def request(**fields):
    return Mock(**{"selector": "all", "load_format": None, "weight_version": None, "flush_cache": False} | fields)


def stored(backend, pool):
    assert backend.batch_set_v1(KEYS, slots(pool, range(6))) == [True] * 6
    return backend


@pytest.mark.parametrize("flush", [True, False])
@pytest.mark.parametrize("source", ["tensor", "distributed"])
def test_an_update_with_no_new_version_ends_the_old_pages(attach, server, scheduler, source, flush):
    pool = filled(mha(), 0)
    with server():
        model, handle = scheduler(pool)
        backend = stored(attach(pool, weight_version="base"), pool)
        handle["begin_weight_update"](request())
        stored(backend, pool)
        assert handle[f"update_weights_from_{source}"](request(flush_cache=flush)).success
        assert model.weight.eq(1).all()
        assert not backend.exists(KEYS[0])
        handle["end_weight_update"](request())
        stored(backend, pool).close()
        hooks._writes = 0  # The next start.
        assert attach(pool, weight_version="base").batch_exists(KEYS) == 0


@pytest.mark.parametrize("call", ["update_weights_from_disk", "update_weights_from_ipc", "begin_weight_update"])
def test_an_update_that_fails_or_is_written_from_outside_ends_them_too(attach, server, scheduler, call):
    pool = filled(mha(), 0)
    with server():
        _, handle = scheduler(pool)
        backend = stored(attach(pool), pool)
        with suppress(Exception):
            handle[call](request())
        assert not backend.exists(KEYS[0])


@pytest.mark.parametrize(("saver", "backup", "hit"), [(False, False, 6), (True, True, 6), (True, False, 0)])
def test_released_weights_keep_their_name_only_if_they_come_back(attach, server, scheduler, saver, backup, hit):
    pool = filled(mha(), 0)
    with server(enable_memory_saver=saver, enable_weights_cpu_backup=backup):
        _, handle = scheduler(pool)
        backend = stored(attach(pool), pool)
        for call in ("release_memory_occupation", "resume_memory_occupation"):
            handle[call](request(tags=["weights"]))
        assert backend.batch_exists(KEYS) == hit


def test_weights_that_the_checker_scrambled_lose_their_name(attach, server):
    checker = srt("utils.weight_checker" if OLD else "model_executor.weight_checker").WeightChecker
    pool = filled(mha(), 0)
    with server():
        backend = stored(attach(pool), pool)
        checker._reset_tensors(MagicMock())
        assert not backend.exists(KEYS[0])


@pytest.mark.parametrize("how", ["new weight version", "loaded from disk again"])
def test_nothing_crosses_a_change_of_weights(attach, server, how):
    pool = filled(mha(), 0)
    with server():
        backend = stored(attach(pool), pool)
        update(how)
        assert not backend.exists(KEYS[0])
        stored(backend, pool).close()
    with server():
        assert attach(pool).batch_exists(KEYS) == 0


def test_a_flush_or_clear_leaves_it_sharing_with_its_next_start_on_a_copy_of_the_model(attach, server, llama, tmp_path):
    pool = filled(mha(), 0)
    with server():
        backend = stored(attach(pool), pool)
        pool.clear()
        assert backend.batch_exists(KEYS) == 6
        backend.clear()
        assert backend.batch_exists(KEYS) == 0
        stored(backend, pool).close()
    with server(model_path=str(shutil.copytree(llama, tmp_path / "copy", copy_function=shutil.copyfile))):
        assert attach(pool).batch_exists(KEYS) == 6


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"load_format": "dummy"}, {"weight_version": "real"}),
        ({"load_format": "remote_instance"}, {}),
        ({"model_path": "s3://bucket/model"}, {}),
        ({"weight_cache_mode": "client"}, {}),
    ],
    ids=str,
)
def test_unknown_weights_start_cold_and_share_nothing(attach, server, settings, options, caplog):
    pool = filled(mha(), 0)
    for each in (settings, settings, {}):
        with server(**each):
            backend = attach(pool, **options)
            assert backend.batch_exists(KEYS) == 0
            stored(backend, pool).close()
    assert "not shared" in caplog.text


@pytest.mark.parametrize(("options", "hit"), [({}, 0), ({"weight_version": "named"}, 6)])
def test_a_backend_that_is_attached_to_a_running_server_shares_only_under_a_given_name(attach, server, options, hit):
    pool, running, hits = filled(mha(), 0), MagicMock(), []
    running.tree_cache.attach_storage_backend = lambda **_: (
        hits.append(attach(pool, **options).batch_exists(KEYS)),
        "",
    )
    with server():
        stored(attach(pool, **options), pool).close()
        srt("managers.scheduler").Scheduler.attach_hicache_storage_wrapped(running, Mock())
    assert hits == [hit]


def test_under_mla_every_rank_stores(attach):
    controller = object.__new__(srt("managers.cache_controller").HiCacheController)
    controller.storage_config = Mock(is_mla_model=True, tp_rank=1)
    vars(controller)["backup_skip"] = True
    controller.storage_backend = attach(mla("page_first"), rank=1, ranks=2)
    assert not controller.backup_skip
    if OLD:
        controller.storage_backend = object()
        assert controller.backup_skip


def test_a_disk_that_does_not_open_or_a_copy_that_does_not_start_is_a_miss(attach, tmp_path, monkeypatch):
    pool = filled(mha(), 0)
    (tmp_path / "file").touch()
    assert attach(pool, disk_dir=str(tmp_path / "file")).batch_set_v1(KEYS, slots(pool, range(6))) == [False] * 6
    backend = stored(attach(pool), pool)
    monkeypatch.setattr(BlockManager, "load", Mock(side_effect=UnavailableError("no thread can start")))
    assert backend.batch_get_v1(KEYS, slots(pool, range(6))) == [False] * 6


@pytest.fixture(scope="module")
def load_weights():
    """The scheduler's step that loads the weights, as it is once SGLang has run the plugin."""
    scheduler = srt("managers.scheduler").Scheduler
    declared = '"sglang.srt.plugins"]\nblockmgr = "blockmgr.integrations.sglang:_register"'
    assert declared in (Path(__file__).parents[2] / "pyproject.toml").read_text()
    assert hasattr(scheduler, "init_model_worker")
    scheduler.init_model_worker = lambda _: "loaded"
    blockmgr.integrations.sglang._register()
    srt("plugins.hook_registry").HookRegistry.apply_hooks()
    return lambda: scheduler.init_model_worker(None)


def flags(**options):
    config = json.dumps(BACKEND | {"disk_dir": "kv", "disk_bytes": "1MiB"} | options)
    return {"hicache_storage_backend": "dynamic", "hicache_storage_backend_extra_config": config}


@pytest.mark.parametrize(
    ("options", "told"), [({"disk_byte": 1}, "did you mean 'disk_bytes'"), ({"host_bytes": MEMORY // 3}, "for 4 here")]
)
def test_a_wrong_option_stops_the_start_before_the_weights_load(server, load_weights, options, told):
    with server(**flags(**options), tp_size=4), pytest.raises(ConfigError, match=told):
        load_weights()
    for others in ({}, flags(**options, module_path="another")):
        with server(**others):
            assert load_weights() == "loaded"


def test_files_that_are_overwritten_after_the_load_do_not_lend_it_their_name(attach, server, load_weights, tmp_path):
    pool, weights = filled(mha(), 0), tmp_path / "model.safetensors"
    weights.write_bytes(b"loaded")
    with server(**flags(), model_path=str(weights)):
        for _ in range(2):
            load_weights()
            weights.write_bytes(b"saved later")
            backend = attach(pool)
            assert backend.batch_exists(KEYS) == 0
            stored(backend, pool).close()


def test_a_hub_model_that_the_load_itself_downloads_is_shared(attach, server, load_weights, tmp_path):
    pool = filled(mha(), 0)
    for machine, hit in [(tmp_path / "first", 0), (tmp_path / "second", 6)]:
        with server(**flags(), model_path="org/name", download_dir=str(machine)):
            load_weights()
            download(machine)
            backend = attach(pool)
            assert backend.batch_exists(KEYS) == hit
            stored(backend, pool).close()


def test_scales_that_were_calibrated_again_between_two_starts_miss(attach, server, tmp_path):
    pool, scales = filled(mha(), 0), tmp_path / "scales.json"
    for saved, hit in [("1.0", 0), ("1.0", 6), ("2.0", 0)]:
        scales.write_text(saved)
        with server(quantization_param_path=str(scales)):
            backend = attach(pool)
            assert backend.batch_exists(KEYS) == hit
            stored(backend, pool).close()


@pytest.mark.parametrize("version", ["0.5.20", "1.1.0", "2.0.0rc1"])
def test_other_releases_are_refused_with_the_range(attach, monkeypatch, version):
    monkeypatch.setattr(metadata, "version", lambda _: version)
    with pytest.raises(ConfigError, match=r"0\.5\.21 to 1\.0"):
        attach(mha())
    # A server that does not use the backend is left alone.
    monkeypatch.setattr(srt("plugins.hook_registry").HookRegistry, "register", register := Mock())
    blockmgr.integrations.sglang._register()
    register.assert_not_called()


@pytest.mark.skipif(OLD, reason="this is that run")
def test_all_of_this_holds_on_the_oldest_release():
    root = Path(__file__).parents[2]
    path = os.pathsep.join([str(root / ".venv-engines/releases/sglang-0.5.21"), str(root)])
    command = [sys.executable, "-m", "pytest", "-q", __file__]
    ran = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert ran.returncode == 0 and "2 skipped" in ran.stdout, ran.stdout[-5000:]


def test_a_backend_that_is_attached_after_an_update_does_not_take_the_weights_for_the_files(attach, server):
    pool = filled(mha(), 0)
    with server():
        backend = attach(pool)
        backend.batch_set_v1(KEYS, slots(pool, range(6)))
        backend.close()
        update("loaded from disk again")
        assert attach(pool).batch_exists(KEYS) == 0


def test_pages_that_arrive_between_an_update_and_its_flush_are_dropped_with_it(attach, server):
    pool = filled(mha(), 0)
    with server():
        backend = attach(pool)
        update("new weight version")
        for hit in (0, 6):  # Any other flush leaves the storage alone.
            backend.batch_set_v1(KEYS, slots(pool, range(6)))
            pool.clear()
            assert backend.batch_exists(KEYS) == hit


@pytest.mark.parametrize("change", [{"dtype": "float16"}, {"modelopt_quant": "fp8"}, {"load_format": "dummy"}], ids=str)
def test_a_server_that_computes_otherwise_does_not_read_these_pages(attach, server, change):
    pool = filled(mha(), 0)
    for settings, hit in [({}, 0), ({}, 6), (change, 0)]:
        with server(**settings):
            backend = attach(pool)
            assert backend.batch_exists(KEYS) == hit
            backend.batch_set_v1(KEYS, slots(pool, range(6)))
            backend.close()


def test_an_adapter_that_was_trained_further_between_two_starts_misses(attach, server, tmp_path_factory):
    pool, folder = filled(mha(), 0), tmp_path_factory.mktemp("adapter")
    for saved, hit in [(b"first", 0), (None, 6), (b"second", 0)]:
        if saved:
            (folder / "adapter_model.safetensors").write_bytes(saved)
        with server(
            enable_lora=True, lora_paths=[srt("lora.lora_registry").LoRARef(lora_name="one", lora_path=str(folder))]
        ):
            backend = attach(pool)
            assert backend.batch_exists(KEYS) == hit
            backend.batch_set_v1(KEYS, slots(pool, range(6)))
            backend.close()


def test_replicas_get_a_directory_each(attach, server):
    pool = filled(mha(), 0)
    for replica in range(2):
        with server(replica):
            backend = attach(pool)
            assert backend.batch_exists(KEYS) == 0
            assert all(backend.batch_set_v1(KEYS, slots(pool, range(6))))


def test_the_controllers_threads_store_look_up_and_load_at_once(attach):
    source = filled(mha(), 0)
    backend, expected = attach(source, disk_bytes="300KiB"), contents(source)
    chains = [[f"{chain} {page}" for page in range(4)] for chain in range(5)]

    def back_up():
        for chain in list(range(5)) * 20:
            backend.batch_set_v1(chains[chain], slots(source, range(4 * chain, 4 * chain + 4)))

    with ThreadPoolExecutor(1) as thread:
        backup, checked = thread.submit(back_up), 0
        while not (backup.done() and checked):
            for chain, keys in enumerate(chains):
                held = keys[: backend.batch_exists(keys)]
                arrived = sum(backend.batch_get_v1(held, slots(source, range(28, 32))[: PAGE * len(held)]))
                assert contents(source)[28 : 28 + arrived] == expected[4 * chain : 4 * chain + arrived]
                checked += arrived
        backup.result()


def test_pools_whose_pages_it_cannot_find_are_refused(attach):
    striped = mha()
    striped.owned_storage_pages = None
    with pytest.raises(LayoutError, match="--enable-kv-cache-sharding"):
        attach(striped)


def test_wrong_options_and_indices_are_refused(attach):
    pool = mha()
    with pytest.raises(ConfigError, match="no option 'disk_byte'; did you mean 'disk_bytes'"):
        attach(pool, disk_byte=1)
    with pytest.raises(ConfigError, match="names no tier"):
        attach(pool, disk_dir=None, disk_bytes=None)
    with pytest.raises(ConfigError, match="lru"):
        attach(pool, eviction="fifo")
    with pytest.raises(BlockIdError, match="whole pages"):
        attach(pool).batch_get_v1(KEYS[:1], torch.arange(1, PAGE + 1))


def after(count, **extra):
    return storage.HiCacheStorageExtraInfo(prefix_keys=KEYS[:count], extra_info=extra)


def test_a_later_server_goes_on_from_the_middle_of_a_request_in_the_shared_store(attach, tmp_path):
    options = {"disk_dir": None, "disk_bytes": None, "shared": f"file://{tmp_path}", "shared_bytes": "64MiB"}
    source, states = filled(mha(), 0), filled(mamba(), 1)
    backend = attach(source, {PoolName.MAMBA: states}, **options)
    for first in (0, 3):
        assert all(backend.batch_set_v1(KEYS[first : first + 3], slots(source, range(first, first + 3)), after(first)))
    backend.batch_set_v2([PoolTransfer(PoolName.MAMBA, slots(states, [4]), keys=[KEYS[4]])], after(4))
    backend.close()
    backend = attach(target := mha(), {PoolName.MAMBA: (restored := mamba())}, **options)
    last = PoolTransfer(
        PoolName.MAMBA, slots(states, [0]), keys=[KEYS[4]], hit_policy=storage.PoolHitPolicy.TRAILING_PAGES
    )
    assert backend.batch_exists(KEYS[2:], after(2)) == 4
    assert backend.batch_exists_v2(KEYS[2:], [last], after(2)).kv_hit_pages == 3
    assert backend.batch_get_v1(KEYS[2:], slots(target, range(2, 6)), after(2)) == [True] * 4
    assert backend.batch_get_v2([last], after(4)) == {"mamba": [True]}
    assert (contents(target)[2:6], contents(restored)[0]) == (contents(source)[2:6], contents(states)[4])


def test_pages_of_updated_weights_stay_out_of_the_shared_store(attach, server, tmp_path):
    with server():
        backend = attach(pool := filled(mha(), 0), shared=str(tmp_path / "store"), shared_bytes="64MiB")
        update("new weight version")
        stored(backend, pool).close()
    assert not list(tmp_path.rglob("*.kv"))


def req(fields, salt=None, **more):
    sampling = srt("sampling.sampling_params").SamplingParams(custom_params=fields)
    kind = srt("managers.schedule_batch" if OLD else "managers.req").Req
    return kind("id", "", array("q", range(2 * PAGE)), sampling, cache_salt=salt, **more)


def controller_of(backend):
    controller = object.__new__(srt("managers.cache_controller").HiCacheController)
    vars(controller).update(storage_backend=backend, backup_queue=queue.Queue(), page_size=PAGE)
    vars(controller).update(page_set_func=controller._page_set_zero_copy, storage_stop_event=threading.Event())
    return controller


def offload(backend, pool, requests):
    """A page for each request, as a decoder writes it, and then one for none."""
    offloader = object.__new__(offloading.DecodeKVCacheOffloadManager)
    controller = offloader.cache_controller = controller_of(backend)
    controller.get_hash_str, offloader.page_size, offloader.ongoing_backup = lambda ids, _: KEYS[ids[0]], PAGE, {}
    for page, request in enumerate(requests):
        offloader._trigger_backup(request, slots(pool, [page]), [page] * PAGE, 0, "", [])
    controller.write_storage(slots(pool, [len(requests)]), [], [KEYS[len(requests)]])
    while not controller.backup_queue.empty():
        controller._page_backup(backup := controller.backup_queue.get())
        assert backup.completed_tokens == PAGE


def test_pages_of_an_adapter_that_was_loaded_later_stay_out_of_the_shared_store(attach, server, llama, tmp_path):
    named = srt("lora.lora_registry").LoRARef(lora_name="one", lora_path=llama)
    store = {"shared": str(tmp_path / "store"), "shared_bytes": "64MiB"}
    with server(enable_lora=True, lora_paths=[named]):
        backend = attach(pool := filled(mha(), 0), **store)
        offload(backend, pool, [req(None, lora_id=named.lora_id), req(None, lora_id="random")])
        assert [backend.exists(key) for key in KEYS[:2]] == [True, True]
        backend.close()
        backend = attach(pool, disk_dir=None, disk_bytes=None, **store)
        assert [backend.exists(key) for key in KEYS[:2]] == [True, False]


def test_a_decoder_offloads_on_its_requests_terms_and_nothing_that_no_request_claims(attach, tmp_path):
    backend = attach(pool := filled(mha(), 0), control=str(tmp_path / "control"))
    requests = [req(None, "gone"), req(None, "stays"), req({"blockmgr.ttl": 0}), req({"max_offload_tokens": PAGE})]
    offload(backend, pool, requests)
    assert [backend.exists(key) for key in KEYS[:5]] == [True, True, False, False, False]
    assert main(["control", str(tmp_path / "control"), "--forget", "gone"]) == 0
    assert [backend.exists(key) for key in KEYS[:2]] == [False, True]


@pytest.mark.parametrize(("limit", "loaded"), [(2 * PAGE, 2 * PAGE), (PAGE, 0)])
def test_a_decoder_promises_no_more_of_a_hit_than_its_request_may_load(attach, limit, loaded):
    decoder = decoding.DecodeHiCachePreallocMixin()
    decoder.scheduler, decoder.tree_cache = Mock(), MagicMock(cache_controller=controller_of(attach(mha())))
    decoder.tree_cache.query_storage_hit_length.return_value = 2 * PAGE
    match = decoder._build_decode_prefix_match(req({"max_load_tokens": limit}), MagicMock(host_hit_length=0))
    assert match.l3_storage_hit_length == loaded


def test_claims_take_bounded_memory_and_a_forgotten_one_allows_nothing():
    claims = Claims(None)
    for page in range(1000):
        claims.age(10)
        claims.add([str(page)], RequestTerms(""), 0, 0)
    with claims.writing(claims.hand_over(hashes := list(map(str, range(1000))))):
        allowed = [page for run, _ in claims.stores(hashes) for page in hashes[run]]
    assert allowed == hashes[-20:]


def test_a_release_whose_requests_cannot_be_followed_is_refused(attach, monkeypatch):
    monkeypatch.delattr(srt("mem_cache.unified_radix_cache").UnifiedRadixCache, "insert")
    with pytest.raises(ConfigError, match=r"no UnifiedRadixCache\.insert"):
        attach(mha())


@pytest.mark.skipif(OLD, reason="SGLang 0.5 takes no events from its storage")
def test_sglang_publishes_the_pages_that_every_rank_has_on_disk(attach, server):
    events = srt("disaggregation.kv_events")
    joining = srt("mem_cache.storage_events")
    pages = {
        key: events.BlockStored([at], at - 1 if at else None, [at] * PAGE, PAGE, None) for at, key in enumerate(KEYS)
    }
    described, pool = after(0, kv_event_metadata=pages), filled(mha(), 0)

    def published():
        own, other = (backend.take_kv_events() for backend in ranks)
        joined = reducer.update({1: joining.page_rows(other)}, local_shard=0, local_events=own)
        assert {(event.medium, event.ownership) for event in joined} <= {("DISK", "blockmgr")}
        return [(type(event).__name__, *event.block_hashes) for event in joined]

    assert not attach(mha(), disk_dir=None, disk_bytes=None, host_bytes="1MiB").publishes_kv_events
    for copy in ("batch_set_v1", "batch_get_v1"):  # The second time, they were found at the start.
        with server(kv_events_config='{"publisher": "null"}'):
            ranks = [attach(pool, rank=rank, ranks=2, host_bytes="1MiB") for rank in range(2)]
        reducer = joining.StorageEventReducer(ranks[0].kv_event_shard_count)
        for backend in ranks:
            assert backend.publishes_kv_events
            assert not published()
            assert all(getattr(backend, copy)(KEYS, slots(pool, range(6)), described))
            backend._manager("kv").flush()
            assert backend.pending_kv_events()
        assert published() == [("BlockStored", at) for at in range(6)]
        if copy == "batch_get_v1":
            ranks[1].clear()
            assert sorted(published()) == [("BlockRemoved", at) for at in range(6)]
        for backend in ranks:
            backend.close()

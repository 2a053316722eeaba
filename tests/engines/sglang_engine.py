"""SGLang's real Engine on a CPU: its HTTP server, tokenizer manager, schedulers, model, tree and controller.

Only its compiled kernels have stand-ins. A process that has imported SGLang forks each engine, one at a time.
"""

import asyncio
import contextlib
import hashlib
import itertools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from array import array
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace

import meteorjson

ROOT, PAGE = Path(__file__).parents[2], 16
RELEASES = {"1.0": [], "0.5.21": [str(ROOT / ".venv-engines/releases/sglang-0.5.21")]}
BACKEND = {"backend_name": "blockmgr", "module_path": "blockmgr.integrations.sglang", "class_name": "BlockmgrStorage"}
_PLUGIN = "[sglang.srt.plugins]\nblockmgr = blockmgr.integrations.sglang:_register"
SMALL = {
    "device": "cpu",
    "dtype": "float32",
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "skip_tokenizer_init": True,
    "disable_overlap_schedule": True,
    "page_size": PAGE,
    "context_length": 512,
    "max_total_tokens": 512,
    "chunked_prefill_size": 64,
    "max_running_requests": 4,
    "nccl_port": 1,  # Unused: the ranks meet in a file.
    "log_level": "warning",
    "enable_hierarchical_cache": True,
    "hicache_ratio": 4,
    "hicache_io_backend": "direct",
    "hicache_mem_layout": "layer_first",
    "hicache_storage_backend": "dynamic",
    "hicache_storage_prefetch_policy": "wait_complete",
}


class Engines:
    def __init__(self, release, folder):
        self.release, self._log = release, folder / "log"
        self._pipe, theirs = multiprocessing.Pipe()
        env = {
            "PYTHONPATH": os.pathsep.join([*RELEASES[release], str(ROOT)]),
            "HF_HUB_OFFLINE": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "SGLANG_HOST_IP": "127.0.0.1",
            "SGLANG_PLUGINS": "none",
            "TORCHDYNAMO_DISABLE": "1",
            "TRITON_INTERPRET": "1",
            "OMP_NUM_THREADS": "1",
        }
        with theirs, self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                env=os.environ | env,
                pass_fds=[theirs.fileno()],
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @contextlib.contextmanager
    def start(self, model, options, env=None, **settings):
        config = json.dumps(BACKEND | {"prefetch_threshold": PAGE} | options, default=str)
        self.call(env or {}, SMALL | {"model_path": model, "hicache_storage_backend_extra_config": config} | settings)
        try:
            yield self
        finally:
            self.call("shutdown", None)

    def call(self, *message):
        self._pipe.send(message)
        assert self._pipe.poll(120), self.log()[-6000:]
        failure, result = self._pipe.recv()
        assert not failure, f"{failure}\n{self.log()[-6000:]}"
        return result

    def generate(self, prompt, fields=None, new=1, **request):
        """It returns once all that SGLang has decided to write is in the files."""
        sampling = {"temperature": 0, "max_new_tokens": new, "ignore_eos": True}
        if isinstance(fields, list):  # A batch.
            sampling = [sampling | {"custom_params": each} for each in fields]
        else:
            sampling["custom_params"] = fields
        reply = self.call("generate", {"input_ids": prompt, "sampling_params": sampling, **request})
        self.settle()
        return reply

    def settle(self, evict=False):
        for each in (False, True, False) if evict else (False,):
            self.call("settle", {"evict": each})

    def log(self):
        return self._log.read_text()

    def close(self):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._pipe.close()


def _copy(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices]


def _delay_backups(pool, tree):
    """As on a GPU, a copy to the host lands some steps after it was started."""
    back_up, finish, count = pool.backup_from_device_all_layer, tree._finish_write_through_ack, tree._count_ready_acks
    started, polls = [], itertools.count()

    def land(*args):
        while started:
            started.pop(0)()
        finish(*args)

    def ready(self, acks):
        waits = acks and acks is self.cache_controller.ack_write_queue and next(polls) % 8 < 7
        return 0 if waits else count(self, acks)

    pool.backup_from_device_all_layer = lambda *args, **kwargs: started.append(partial(back_up, *args, **kwargs))
    tree._finish_write_through_ack, tree._count_ready_acks = land, ready


def _hash(raw, length, width, is_bigram, prior, page_size):
    hashes = []
    for start in range(0, length, page_size or length):
        prior = hashlib.sha256((prior or b"") + array("I", raw[start : start + (page_size or length)])).digest()
        hashes.append(prior.hex())
    return hashes if page_size else hashes[0]


def _import():
    sys.modules["orjson"] = meteorjson  # SGLang 0.5 needs the one, and 1.0 brings the other, which has the same API.
    from tests.engines.sglang_parts import srt

    for name in ("arg_groups.model_overrides", "arg_groups.pipeline", "models.llama", "models.gemma2"):
        srt(name)
    engine = srt("entrypoints.engine")
    srt("entrypoints.http_server")
    srt("mem_cache.pool_host.common")._cuda_host_register = lambda *_, **__: None
    srt("mem_cache.pool_host.mha").transfer_kv_direct = srt("mem_cache.pool_host.mla").transfer_kv_direct = _copy
    srt("mem_cache.cpp_utils.native_hash")._load_native_hash_module = lambda: SimpleNamespace(get_hash=_hash)
    srt("utils.numa_utils").init_threads_binding = lambda **_: "all"  # It wants a NUMA node for each rank.
    tree = srt("mem_cache.unified_radix_cache").UnifiedRadixCache
    _delay_backups(srt("mem_cache.pool_host.mha").MHATokenToKVPoolHost, tree)
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *_, **__: None
    import blockmgr.integrations.sglang.storage  # noqa: F401

    def settle(self, evict):
        assert self.is_fully_idle(), "busy"
        if evict:
            self.tree_cache.evict(srt("mem_cache.base_prefix_cache").EvictParams(num_tokens=1 << 20))
        for manager in self.tree_cache.cache_controller.storage_backend._managers.values():
            manager.flush()

    # It is one of the few calls that an Engine can make on its ranks.
    handlers = srt("managers.scheduler_components.weight_updater").SchedulerWeightUpdaterManager
    handlers.save_remote_model = lambda self, parameters: settle(self.scheduler, **parameters)
    return engine.Engine


def _settle(engine, **parameters):
    for _ in range(2000):
        try:
            return engine.collective_rpc("save_remote_model", **parameters)
        except (AssertionError, RuntimeError) as error:
            if "busy" not in str(error):
                raise
            time.sleep(0.01)
    raise TimeoutError("the scheduler stays busy")


def _flush(engine):
    assert engine.flush_cache().success


def _listen(engine):
    """As `launch_server` does once it has the processes, but in a thread, so that the tests' calls still arrive."""
    from tests.engines.sglang_parts import srt

    parts = engine.server_args, engine.tokenizer_manager, engine.template_manager, engine.port_args
    ready, run = threading.Event(), srt("entrypoints.http_server")._setup_and_run_http_server
    run = partial(run, *parts, engine._scheduler_init_result.scheduler_infos, None, launch_callback=ready.set)
    threading.Thread(target=run, daemon=True).start()
    assert ready.wait(60)

    def on_its_loop(call):  # The tokenizer manager has that from its first request on.
        return asyncio.run_coroutine_threadsafe(call, engine.tokenizer_manager.event_loop).result()

    engine.loop = SimpleNamespace(run_until_complete=on_its_loop)


_CALLS = {"settle": _settle, "flush_cache": _flush, "listen": _listen}


def _serve(pipe, make, env, settings):
    os.environ.update(env)
    if env.get("NO_ATTENTION"):  # SGLang's own, on a CPU, needs a window pool as large as the full one.
        from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

        TorchNativeAttnBackend._run_sdpa_forward_extend = lambda _, query, output, *args, **kwargs: output.copy_(query)
    # As if the package were installed.
    Path(tempfile.tempdir, "blockmgr.dist-info").mkdir()
    Path(tempfile.tempdir, "blockmgr.dist-info/METADATA").write_text("Name: blockmgr\nVersion: 0\n")
    Path(tempfile.tempdir, "blockmgr.dist-info/entry_points.txt").write_text(_PLUGIN)
    sys.path.append(tempfile.tempdir)
    engine, name = None, "start"
    while name != "shutdown" and (engine or name == "start"):
        try:
            if engine is None:
                name = "started"
                engine, result = make(**settings), None
            else:
                name, arguments = pipe.recv()
                result = _CALLS.get(name, getattr(make, name, None))(engine, **arguments or {})
            pipe.send((None, result))
        except Exception:
            pipe.send((traceback.format_exc(), None))


if __name__ == "__main__":
    pipe, make = Connection(int(sys.argv[1])), _import()
    while True:
        env, settings = pipe.recv()
        if settings is None:  # The engine that it was to shut down has died.
            pipe.send((None, None))
            continue
        with tempfile.TemporaryDirectory() as folder:
            if not (child := os.fork()):
                tempfile.tempdir = folder
                _serve(
                    pipe, make, env | {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/ranks"}, settings
                )
                os._exit(0)
            if os.waitpid(child, 0)[1]:
                pipe.send(("the engine has died", None))

"""vLLM's real scheduler, allocator and KV tensors around a model that only checks what it reads.

This reaches what no CPU server does: every axis order, MLA, state groups, several ranks, overlapping steps. The model
fills each page with bytes that depend on the layer, the rank and every token up to the page's end, and before each step
it asserts that every page it would attend to holds just those.
"""

import copy
import hashlib
import itertools
import pickle
import time
from collections import Counter, deque
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import torch
import vllm
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.model_executor.models import registry
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_interface import MambaSpec, group_kernel_blocks
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

from blockmgr.bench.suites.engines.server import FOR_PREFILL
from blockmgr.integrations.vllm import identity, places

BLOCK = 16
POLICIES_APART = vllm.__version_tuple__ >= (0, 35)
registry._run_in_subprocess = lambda inspect: inspect()  # As in preload.py.


def vllm_config(model, role="kv_both", extra=None, **arguments):
    transfer = {"kv_connector": "BlockmgrConnector", "kv_role": role, "kv_connector_extra_config": extra or {}}
    arguments = {"max_model_len": 256, "max_num_batched_tokens": 64, "max_num_seqs": 8} | arguments
    return EngineArgs(
        model,
        skip_tokenizer_init=True,
        enforce_eager=True,
        kv_transfer_config=KVTransferConfig(**transfer),
        **arguments,
    ).create_engine_config()


class Layer(NamedTuple):
    """A kind of attention, as in the names of vLLM's managers, with its spec's fields and its policy's."""

    kind: str
    fields: dict
    policy: dict = {}  # noqa: RUF012

    def but(self, **fields):
        return self._replace(fields=self.fields | fields)

    def for_vllm(self):
        if not POLICIES_APART:
            return getattr(kv_cache_interface, f"{self.kind}Spec")(**self.fields, **self.policy)
        manager = getattr(managers, f"{self.kind}Manager", managers.FullAttentionManager)
        spec = getattr(kv_cache_interface, f"{self.kind}Spec", kv_cache_interface.AttentionSpec)
        policy = {"enable_prefix_caching": True} if spec is MambaSpec else self.policy
        config = kv_cache_interface.ManagerConfig(manager, manager.Params(**policy))
        return kv_cache_interface.KVCacheLayerConfig(config, spec(**self.fields))


def plan(config, layers, ranks):
    """The scheduler's KV config, and each rank's."""
    specs = [{name: layer.for_vllm() for name, layer in layers.items()} for _ in range(ranks)]
    memory = [1 << 30] * ranks
    if POLICIES_APART:
        from vllm.v1.core import kv_cache_planning as planning

        return planning.plan_kv_cache(config, specs, memory, planning.get_global_kv_cache_groups(config, specs))
    managers.register_all_kvcache_specs(config)
    per_rank = kv_cache_utils.get_kv_cache_configs(config, specs, memory)
    return kv_cache_utils.generate_scheduler_kv_cache_config(per_rank), per_rank


@lru_cache(4096)
def page_content(cause, shape):
    content = bytearray(hashlib.shake_128(cause.encode()).digest(shape.numel()))
    return torch.frombuffer(content, dtype=torch.uint8).view(shape)


class Executor:
    """Calls each rank's worker in this process. `model` is all that the connector sees of a rank's weights."""

    def __init__(self, ranks):
        self.models, self.sleeping_tags = [torch.nn.Linear(4, 4) for _ in range(ranks)], set()
        self.drafter, self.worker_methods = torch.nn.Linear(4, 4), {}

    @property
    def is_sleeping(self):
        return bool(self.sleeping_tags)

    def get_model(self, rank):
        assert not self.is_sleeping, "the weights are unmapped"
        return self.models[rank]

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
        workers = [
            SimpleNamespace(
                parallel_config=SimpleNamespace(rank=rank),
                get_model=partial(self.get_model, rank),
                get_draft_model=lambda: self.drafter,
                weight_transfer_engine=SimpleNamespace(half_written=False),
                **{name: partial(work, rank) for name, work in self.worker_methods.items()},
            )
            for rank in range(len(self.models))
        ]
        if callable(method):
            return [method(worker, *args) for worker in workers]
        return [getattr(worker, method, lambda *_: None)(*args) for worker in workers]

    def sleep(self, level):
        self.sleeping_tags = {"weights", "kv_cache"}

    def wake_up(self, tags):
        self.sleeping_tags = set()

    def __getattr__(self, name):
        return lambda *_: True


class Core(EngineCore):
    """vLLM's own pause, sleep, reset and calls to workers, without the start that loads a model."""

    def __init__(self, config, scheduler, workers):
        self.vllm_config, self.scheduler, self.workers = config, scheduler, workers
        self.model_executor, self.mm_receiver_cache, self.batch_queue = Executor(len(workers)), None, None
        self.model_executor.vllm_config, self._kv_cache_reclaimable = config, False
        self.model_executor.get_kv_connector_handshake_metadata = lambda: [self.handshakes()]
        if states := getattr(vllm.v1.engine.core, "CheckpointState", None):
            self._checkpoint_state = states.RUNNING
        scheduler.connector.set_xfer_handshake_metadata_pp_aware(self.handshakes())

    def handshakes(self):
        return {(0, rank): worker.get_handshake_metadata() for rank, worker in enumerate(self.workers)}


class Engine:
    def __init__(self, model, specs, *, layout="LBHNC", ranks=1, blocks=40, overlap=False, kernel_block=None, **config):
        """With a `backend`, the specs are the whole model's, and their heads are divided among the ranks."""
        hash_lookahead, self.backend = config.pop("hash_lookahead", 0), config.pop("backend", None)
        self.scale = config.pop("scale", lambda rank: 1.0)
        self.heads = {name: layer.fields.get("num_kv_heads") for name, layer in specs.items()} if self.backend else {}
        specs = specs | {
            name: specs[name].but(num_kv_heads=max(all_ // ranks, 1)) for name, all_ in self.heads.items() if all_
        }
        self.config = config = vllm_config(model, num_gpu_blocks_override=blocks, tensor_parallel_size=ranks, **config)
        cache = config.cache_config
        cache.block_size, cache.kv_cache_layout = BLOCK, layout
        if any(layer.kind == "Mamba" for layer in specs.values()):
            cache.mamba_block_size = BLOCK
            if not POLICIES_APART:
                cache.mamba_cache_mode = "align"
        config.scheduler_config.async_scheduling = overlap
        config.scheduler_config.disable_hybrid_kv_cache_manager = False
        self.layers, (self.kv_config, per_rank) = specs, plan(config, specs, ranks)
        for each in (self.kv_config, *per_rank):
            each.kv_cache_layout = layout
        cache.num_gpu_blocks = self.kv_config.num_blocks
        alignment, hash_tokens = kv_cache_utils.resolve_kv_cache_block_sizes(self.kv_config, config)
        kv_cache_utils.init_none_hash(sha256)
        lookahead = [hash_lookahead] if POLICIES_APART else []
        self._hasher = kv_cache_utils.get_request_block_hasher(hash_tokens, sha256, *lookahead)
        if POLICIES_APART:
            config.num_hash_lookahead_tokens = hash_lookahead
            hits = kv_cache_utils.resolve_cache_hit_alignment_tokens(self.kv_config, config, alignment, hash_tokens)
            for each in (self.kv_config, *per_rank):
                each.hash_block_size, each.cache_hit_alignment_tokens = hash_tokens, hits
        self.tensors = [
            allocate_kv_cache(each, torch.device("cpu"), KVCacheLayout[layout], kernel_block and [kernel_block])
            for each in per_rank
        ]
        self.workers = self._start_workers(per_rank)
        kind = AsyncScheduler if overlap else Scheduler
        self.scheduler = kind(config, self.kv_config, StructuredOutputManager(config), alignment, hash_tokens)
        self.core = Core(config, self.scheduler, self.workers)
        self._aggregator = KVOutputAggregator(ranks)
        self._depth, self._steps = 2 if overlap else 1, deque()
        self._numbers, self._tokens = itertools.count(), {}
        self.computed, self.events, self.transfer_params = Counter(), [], {}
        self.weights, self._weights_of = 0, {}
        self.unsaved_ranks = set()  # They are told to save only in steps without a forward pass.

    def write_weights(self, rank=-1):
        """Change one value in place, telling nobody."""
        self.core.model_executor.models[rank].weight.data[0, 0] += 1
        self.weights += 1

    def _start_workers(self, per_rank):
        said, workers, ranks = {}, [], len(per_rank)
        world = SimpleNamespace(broadcast_object=lambda own, _: said.setdefault(next(rounds), own))
        with patch.object(identity, "get_world_group", lambda: world), patch.object(places, "loaded_models") as models:
            for rank, (kv_config, tensors) in enumerate(zip(per_rank, self.tensors, strict=True)):
                # The ranks start one after another, so they hear only the first.
                rounds, world.world_size, world.local_rank, world.rank_in_group = itertools.count(), 1, rank, rank
                config = copy.deepcopy(self.config)
                config.parallel_config.rank = rank
                models.return_value = [
                    self._attention(config, name, rank, ranks) for name in self.heads if self.heads[name]
                ]
                workers.append(KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, kv_config))
                workers[-1].register_kv_caches(tensors)
        return workers

    def _attention(self, config, name, rank, ranks):
        """vLLM's modules, with no weights and only the attributes that say what their pages hold."""
        parent, fields = torch.nn.Module(), self.layers[name].fields
        attention, projection = (kind.__new__(kind) for kind in (Attention, QKVParallelLinear))
        for child, module in (("attn", attention), ("qkv_proj", projection)):
            torch.nn.Module.__init__(module)
            parent.add_module(child, module)
        backend = SimpleNamespace(get_name=lambda: self.backend)
        vars(attention).update(layer_name=name, attn_backend=backend, _k_scale=torch.tensor(self.scale(rank)))
        vars(projection).update(fields, total_num_kv_heads=self.heads[name], tp_size=ranks, tp_rank=rank)
        config.compilation_config.static_forward_context[name] = attention
        return parent

    def _content(self, cause, layer, rank, shape):
        if not (total := self.heads.get(layer)):
            return page_content(repr([*cause, layer, rank]), shape)
        first, one = rank * total // len(self.tensors), torch.Size([*shape[:-3], *shape[-2:]])
        return torch.stack([page_content(repr([*cause, layer, first + head]), one) for head in range(shape[-3])], -3)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.scheduler.shutdown()
        for worker in self.workers:
            worker.shutdown()

    def add(self, prompt, new_tokens=1, *, extra_args=None, in_process=False, **fields):
        params = SamplingParams(max_tokens=new_tokens, ignore_eos=True, extra_args=extra_args)
        request = Request(str(next(self._numbers)), list(prompt), params, None, block_hasher=self._hasher, **fields)
        self._tokens[request.request_id] = list(prompt)
        (self.core if in_process else self.scheduler).add_request(request)
        return request

    def admit(self, *request, **fields):
        """Add a request, and step until its lookup has ended."""
        request = self.add(*request, **fields)
        while request.status == RequestStatus.WAITING:
            self.step()
        return request

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def run(self, prompt, new_tokens=1, **fields):
        """How many of the prompt's tokens were not computed."""
        request = self.add(prompt, new_tokens, **fields)
        self.drain()
        assert request.status == RequestStatus.FINISHED_LENGTH_CAPPED
        return len(prompt) + new_tokens - 1 - self.computed[request.request_id]

    def prefill(self, prompt, params=FOR_PREFILL, **fields):
        """The `kv_transfer_params` of the reply. The engine is not stepped any further."""
        request = self.add(prompt, extra_args={"kv_transfer_params": dict(params)}, **fields)
        while not request.is_finished():
            self.step()
        return self.transfer_params[request.request_id]

    def decode(self, prompt, params, new_tokens=3, **fields):
        """How many of the prompt's tokens were computed."""
        return len(prompt) - self.run(prompt, new_tokens, extra_args={"kv_transfer_params": params}, **fields)

    def drain(self):
        deadline = time.monotonic() + 60
        while self.scheduler.has_requests() or self._steps:
            assert time.monotonic() < deadline, "the engine hangs"
            self.step()
        pool = self.scheduler.kv_cache_manager.block_pool
        assert pool.get_num_free_blocks() == pool.num_gpu_blocks - 1

    def forget(self):
        """Empty vLLM's own cache, and its memory."""
        assert self.scheduler.reset_prefix_cache()
        for tensors in self.tensors:
            for tensor in tensors.values():
                tensor.zero_()

    def step(self):
        if self.scheduler.has_requests():
            step = self.scheduler.schedule()
            self._steps.append((step, self._execute(step)))
            if len(self._steps) < self._depth:
                return
        if self._steps:
            publisher, self.scheduler.kv_event_publisher = self.scheduler.kv_event_publisher, self
            for outputs in self.scheduler.update_from_output(*self._steps.popleft()).values():
                self.transfer_params |= {each.request_id: each.kv_transfer_params for each in outputs.outputs}
            self.scheduler.kv_event_publisher = publisher

    def publish(self, batch):
        self.events += batch.events

    def _execute(self, step):
        names = list(step.num_scheduled_tokens)
        sampled = [self._forward(name, step.num_scheduled_tokens[name]) for name in names]
        outputs = []
        for rank, worker in enumerate(self.workers):
            worker.bind_connector_metadata(pickle.loads(pickle.dumps(step.kv_connector_metadata)))
            worker.start_load_kv(None)
            if not (names and rank in self.unsaved_ranks):
                worker.wait_for_save()
            results = worker.get_transfer_results(step.finished_req_ids)
            reply = KVConnectorOutput(
                finished_recving=results.finished_recving,
                failed_recving=results.failed_recving,
                invalid_block_ids=worker.get_block_ids_with_load_errors(),
                kv_connector_stats=worker.get_kv_connector_stats(),
                kv_connector_worker_meta=worker.build_connector_worker_meta(),
            )
            worker.clear_connector_metadata()
            index = {name: place for place, name in enumerate(names)}
            fields = {"req_id_to_index": index} if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__ else {}
            reply = pickle.loads(pickle.dumps(reply))
            outputs.append(ModelRunnerOutput(names, sampled_token_ids=sampled, kv_connector_output=reply, **fields))
        return self._aggregator.aggregate(outputs)

    def _forward(self, name, count):
        request, tokens = self.scheduler.requests[name], self._tokens[name]
        end = request.num_computed_tokens
        start = end - count
        self.computed[name] += count
        if request.drop_stale_output and (name, request.num_preemptions) not in self._weights_of:
            del tokens[request.num_tokens :]
        # A request that spans a weight update keeps what it has, until it is preempted.
        weights = self._weights_of.setdefault((name, request.num_preemptions), self.weights)
        media = [
            (each.mm_position.offset, each.data and each.data["pixels"].data.tolist()) for each in request.mm_features
        ]
        lora = request.lora_request and request.lora_request.lora_path
        tables = self.scheduler.kv_cache_manager.get_block_ids(name)
        for group, table in zip(self.kv_config.kv_cache_groups, tables, strict=True):
            kind, _, policy = self.layers[group.layer_names[0]]
            size = getattr(group, "kv_cache_spec", group).block_size
            last = (end - 1) // size
            read, written = range(-(-start // size)), range(start // size, last + 1)
            if kind == "SlidingWindow":
                read = read[max(start - policy["sliding_window"] + 1, 0) // size :]
            elif kind == "DFlashSlidingWindow":  # A test looks at these itself.
                read, written = [], [place for place in written if table[place]]
            elif kind == "Mamba":
                read, written = read[-1:], written[-1:]
            for (rank, tensors), layer in itertools.product(enumerate(self.tensors), group.layer_names):
                pages = group_kernel_blocks(tensors[layer], self.kv_config.num_blocks).view(torch.uint8)
                for place, reach in [*((place, start) for place in read), *((place, end) for place in written)]:
                    seen = tokens[: min((place + 1) * size, reach)]
                    cause = [weights, lora, [item for item in media if item[0] < len(seen)], seen]
                    page = pages[table[place]]
                    content = self._content(cause, layer, rank, page.shape)
                    if reach == end:
                        page.copy_(content)
                    elif not torch.equal(page, content):
                        # A prefiller has also written the tokens that this step writes again.
                        cause[-1] = tokens[: min((place + 1) * size, start if kind == "Mamba" else end)]
                        content = self._content(cause, layer, rank, page.shape)
                        assert torch.equal(page, content), f"request {name} reads a wrong block {place} of {layer}"
        if end < len(tokens):
            return []
        tokens.append(sum(tokens) % 500)
        return tokens[-1:]

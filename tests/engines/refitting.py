"""Real vLLM engines in forked children, so that vLLM is imported once however many are started."""

import contextlib
import functools
import secrets
import tempfile
import traceback
from pathlib import Path

import pytest
import torch
import vllm
from safetensors.torch import load_file, save_file

from blockmgr import Publisher, RefitError
from blockmgr.integrations.vllm import tickets
from blockmgr.registry import Registry
from tests.engines import cpu_kernels
from tests.engines.forks import FORKS
from tests.tiny_models import tiny_model, tokens

ONLY_ON_0_32 = pytest.mark.skipif(vllm.__version_tuple__[:2] != (0, 32), reason="0.36 has no CPU kernels for it")
NOT_ON_0_32 = pytest.mark.skipif(vllm.__version_tuple__[:2] == (0, 32), reason="0.32 does not run it on a CPU")
UNQUANTISED = ["lm_head", "re:.*mlp.gate$"]


@contextlib.contextmanager
def engine_process(folder, **options):
    """Gives a function that runs `work(engine, *args)` in the engine's process, and returns what that returns."""
    ours, theirs = FORKS.Pipe()
    child = FORKS.Process(target=_serve, args=(theirs, folder, options))
    child.start()
    theirs.close()

    def run(work, *args):
        ours.send((work, args))
        assert ours.poll(900), "the engine hangs"
        failure, result = ours.recv()
        assert failure is None, failure
        return result

    try:
        yield run
    finally:
        child.kill()
        child.join()


def _serve(pipe, folder, options):
    engine = functools.cache(lambda: Engine(folder, **options))
    while True:
        work, args = pipe.recv()
        try:
            pipe.send((None, work(engine(), *args)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))


class Engine:
    def __init__(self, folder, **options):
        from vllm import LLM, envs

        if vllm.__version_tuple__[:2] != (0, 32):
            cpu_kernels.install()
        ranks = options.get("tensor_parallel_size", 1) * options.get("pipeline_parallel_size", 1)
        envs.VLLM_WORKER_MULTIPROC_METHOD = "fork"
        defaults = {"dtype": "float32", "block_size": 32, "max_model_len": 256, "num_gpu_blocks_override": 64}
        self.llm = LLM(
            str(folder),
            max_num_seqs=2,
            distributed_executor_backend="uni" if ranks == 1 else "mp",
            weight_transfer_config={"backend": "blockmgr"},
            **defaults | {"enforce_eager": True, "skip_tokenizer_init": True} | options,
        )
        self.model = self.llm.apply_model(lambda model: model)[0] if ranks == 1 else None

    def answer(self, prompt=None, **options):
        """Greedy tokens, each with its exact log-probability."""
        from vllm import SamplingParams

        assert self.llm.reset_prefix_cache()
        greedy = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True, logprobs=0, detokenize=False)
        (request,) = self.llm.generate(prompt or {"prompt_token_ids": tokens(50, 0)}, greedy, use_tqdm=False, **options)
        (output,) = request.outputs
        return [(token, step[token].logprob) for token, step in zip(output.token_ids, output.logprobs, strict=True)]

    def refit(self, tensors, **info):
        with tempfile.TemporaryDirectory() as registry, Publisher(registry, model="policy") as publisher:
            publisher.publish(tensors, version=1)
            try:
                self.update(registry, **info)
            finally:
                self.llm.collective_rpc("shutdown_weight_transfer_engine")

    def update(self, registry, **info):
        """As in `refit`, the ranks fetch on a thread of their own. The update reports how that ended."""
        info = {"registry": registry, "model": "policy", "timeout": 60, "ticket": secrets.token_hex(8)} | info
        self.llm.collective_rpc("init_weight_transfer_engine", args=(info,))
        with Registry(registry) as entries, contextlib.suppress(RefitError):
            tickets.fetched(entries, info["ticket"], 300)
        self.llm.collective_rpc("start_weight_update")
        self.llm.collective_rpc("update_weights", args=({},))
        self.llm.collective_rpc("finish_weight_update")


def fresh_answer(folder, **options):
    with engine_process(folder, **options) as run:
        return run(Engine.answer)


def random_model(kind="llama", seed=0, **changes):
    """With no tensor left at a constant, so that one that is not replaced shows."""
    model = tiny_model(kind, seed, **changes)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.ndim == 1:
            tensor.add_(torch.randn_like(tensor), alpha=0.2)
    return model


def tensors_of(folder):
    return {name: tensor.clone() for name, tensor in load_file(Path(folder) / "model.safetensors").items()}


def save_int8(model, folder, *, static=False):
    """As compressed-tensors holds it: every projection in int8, beside its scales.

    If `static`, the weights, the activations and the KV cache have one stored scale for each tensor.
    """
    model.save_pretrained(folder)
    state = {}
    for name, tensor in tensors_of(folder).items():
        state[name] = tensor.bfloat16()
        if name.endswith("_proj.weight"):
            largest = tensor.abs().max().view(1) if static else tensor.abs().amax(1, keepdim=True)
            state[name], state[f"{name}_scale"] = (tensor / (largest / 127)).round().to(torch.int8), largest / 127
            if static:
                state[name.replace(".weight", ".input_scale")] = torch.rand(1) / 20 + 0.05
            if static and name.endswith(("k_proj.weight", "v_proj.weight")):
                state[name.replace("_proj.weight", "_scale")] = torch.rand(1).bfloat16() / 20 + 0.05
    eight = {"num_bits": 8, "type": "int", "symmetric": True}
    weights = eight | {"strategy": "tensor" if static else "channel"}
    inputs = eight | {"strategy": "tensor" if static else "token", "dynamic": not static}
    model.config.quantization_config = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "quantization_status": "compressed",
        "ignore": UNQUANTISED,
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}},
        "kv_cache_scheme": weights | {"type": "float", "dynamic": False} if static else None,
    }
    model.config.save_pretrained(folder)
    save_file(state, Path(folder) / "model.safetensors", {"format": "pt"})


def save_fp8(model, folder, *, strategy, compressed=False):
    """Every projection in FP8: as DeepSeek's are, or as `compressed` tensors."""
    model.save_pretrained(folder)
    state = {}
    for name, tensor in tensors_of(folder).items():
        state[name] = tensor.bfloat16()
        if name.endswith("_proj.weight"):
            high, wide = {"tensor": tensor.shape, "channel": (1, tensor.shape[1]), "block": (128, 128)}[strategy]
            scale = torch.nn.functional.max_pool2d(tensor.abs()[None], (high, wide), ceil_mode=True)[0] / 448
            spread = torch.kron(scale, torch.ones(high, wide))[: tensor.shape[0], : tensor.shape[1]]
            state[name] = (tensor / spread).to(torch.float8_e4m3fn)
            suffix = "_scale_inv" if strategy == "block" and not compressed else "_scale"
            state[name + suffix] = scale[0, 0] if strategy == "tensor" else scale
            if strategy == "tensor":
                state[name.replace(".weight", ".input_scale")] = torch.rand(()) / 50 + 0.02
    config = {"quant_method": "fp8", "activation_scheme": "static"}
    if strategy == "block":
        config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
        config["ignored_layers"] = [name.removesuffix(".weight") for name in state if name.endswith(".gate.weight")]
    if compressed:
        eight = {"num_bits": 8, "type": "float", "symmetric": True}
        weights, inputs = eight | {"strategy": strategy}, eight | {"strategy": "token", "dynamic": True}
        if strategy == "block":
            weights["block_structure"] = [128, 128]
            inputs |= {"strategy": "group", "group_size": 128}
        group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
        config = {"quant_method": "compressed-tensors", "format": "float-quantized", "ignore": UNQUANTISED}
        config |= {"quantization_status": "compressed", "config_groups": {"group_0": group}}
    model.config.quantization_config = config
    model.config.save_pretrained(folder)
    save_file(state, Path(folder) / "model.safetensors", {"format": "pt"})

"""One process prefills a prompt. Another fetches its KV blocks, verified, and decodes the same tokens from them.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/disaggregated.py

On two machines, run this on each with its own --node-rank:

    torchrun --nnodes 2 --node-rank 0 --master-addr HOST examples/disaggregated.py --net-device eth0

With two vLLM servers that are started as in docs/prefill-decode.md, it does what a proxy in front of them does:

    python examples/disaggregated.py --vllm http://127.0.0.1:8100 http://127.0.0.1:8200
"""

from __future__ import annotations

import argparse
import contextlib
import inspect
import json
import os
import socket
import time
import urllib.request
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from blockmgr import LayoutConfig, PhysicalLayout, Registry, TransferEngine
from blockmgr.registry import exchange

PAGE = 16
PROMPT = (
    "A serving engine keeps the keys and values of every token that it has read, in blocks of sixteen tokens. "
    "One machine can compute those blocks and another can generate from them. Explain why that is useful."
)


def config_for(model: Any, tokens: int) -> LayoutConfig:
    shape = model.config
    head_dim = getattr(shape, "head_dim", None) or shape.hidden_size // shape.num_attention_heads
    return LayoutConfig(
        num_blocks=2 * -(-tokens // PAGE),
        num_layers=shape.num_hidden_layers,
        outer_dim=2,
        page_size=PAGE,
        inner_dim=shape.num_key_value_heads * head_dim,
        dtype=model.dtype,
        num_heads=shape.num_key_value_heads,
    )


def step(model: Any, cache: DynamicCache, tokens: list[int]) -> int:
    """Add the tokens to the cache, and return the likeliest next one."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"  # By release.
    return int(model(torch.tensor([tokens]), use_cache=True, **{name: cache}).logits[0, -1].argmax())


def generate(model: Any, cache: DynamicCache, token: int, count: int) -> list[int]:
    """Greedy decoding, from the first generated token and the prompt's cache."""
    tokens = [token]
    while len(tokens) < count:
        tokens.append(step(model, cache, tokens[-1:]))
    return tokens


def prefill(engine: TransferEngine, model: Any, prompt: list[int], count: int, meet: Any) -> list[int]:
    config = config_for(model, len(prompt))
    kv = PhysicalLayout.builder(config).layer_separate("outer block page head dim").allocate_pinned().build()
    blocks = list(range(1, config.num_blocks, 2))
    cache: Any = DynamicCache(config=model.config)
    first = step(model, cache, prompt)
    for index, layer in enumerate(cache.layers):
        pages = torch.zeros(2, len(blocks) * PAGE, config.num_heads, config.head_dim, dtype=config.dtype)
        pages[:, : len(prompt)] = torch.cat([layer.keys, layer.values]).transpose(1, 2)
        kv.view(index)[blocks] = pages.unflatten(1, (-1, PAGE)).transpose(0, 1)

    # The blocks are ours again when the decoder releases them, dies, or takes too long.
    lease = engine.peers.lease(kv, blocks, seconds=120)
    meet(json.dumps({"blob": lease.blob.hex(), "blocks": blocks, "length": len(prompt), "first": first}).encode())
    print(f"prefill: {len(prompt)} tokens in {len(blocks)} blocks; the lease ended: {lease.ended.wait()}", flush=True)
    return generate(model, cache, first, count)


def decode(engine: TransferEngine, model: Any, count: int, meet: Any) -> list[int]:
    """It never sees the prompt, and keeps its blocks in another axis order and at other places."""
    request = json.loads(meet(b""))
    config, blocks = config_for(model, request["length"]), list(range(len(request["blocks"])))
    kv = PhysicalLayout.builder(config).fully_contiguous("block layer outer head page dim").allocate_pinned().build()
    remote = engine.attach(bytes.fromhex(request["blob"]), like=kv)
    start = time.perf_counter()
    result = engine.copy(remote, request["blocks"], kv, blocks, timeout=60).wait()
    took = f"{result.nbytes:,} bytes in {(time.perf_counter() - start) * 1e3:.0f} ms with connecting"
    engine.peers.release(remote)
    print(f"decode: fetched {took}, verified: {result.verified}\ndecode: {result.route}", flush=True)

    cache = DynamicCache(config=model.config)
    for index in config.layers:
        pages = kv.view(index)[blocks].transpose(0, 1).flatten(1, 2)[:, : request["length"]]
        cache.update(*pages.transpose(1, 2).contiguous().split(1), index)
    return generate(model, cache, request["first"], count)


@contextlib.contextmanager
def meeting(url: str | None) -> Iterator[Any]:
    """A function that hands prefill's request to both ranks: through the process group, or by name in a registry."""
    if url is None:
        yield lambda request: exchange(request, timeout=300)[0]
        return
    name = f"disaggregated/{exchange(os.urandom(8))[0].hex()}/prefill"  # Runs that share a registry must not mix.
    with Registry(url) as registry:

        def meet(request: bytes) -> bytes:
            if request:
                registry.keep(name, request)
            elif (request := registry.wait(name, timeout=300) or b"") == b"":
                raise SystemExit(f"no prefill worker appeared in {registry.url}")
            return request

        yield meet


def through_vllm(prefiller: str, decoder: str, prompt: list[int], count: int) -> list[int]:
    """The prefiller's reply has a ticket for its blocks, which goes into the decoder's request."""

    def complete(server: str, tokens: int, params: object) -> Any:
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "return_token_ids": True}
        data = json.dumps(body | {"kv_transfer_params": params}).encode()
        request = urllib.request.Request(f"{server}/v1/completions", data, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request, timeout=300) as reply:
            return json.load(reply)

    prefilled = complete(prefiller, 1, {"do_remote_decode": True, "do_remote_prefill": False})
    return list(complete(decoder, count, prefilled["kv_transfer_params"])["choices"][0]["token_ids"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=24, help="how many to generate")
    parser.add_argument("--net-device", help="where the other machine is reached; loopback by default")
    parser.add_argument("--registry", help="a file:// or redis:// URL to meet in, in place of the process group")
    parser.add_argument("--vllm", nargs=2, metavar=("PREFILLER", "DECODER"), help="the URLs of two vLLM servers")
    args = parser.parse_args()
    if not args.vllm and os.environ.get("WORLD_SIZE") != "2":
        parser.error("start two ranks with torchrun; --help shows how")
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    chat = [{"role": "user", "content": args.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    if args.vllm:
        print(tokenizer.decode(through_vllm(args.vllm[0], args.vllm[1], prompt, args.tokens)))
        return

    # Left alone, gloo listens on the host name's address, which on many machines is a loopback one.
    interfaces = {name for _, name in socket.if_nameindex()}
    for name in filter(interfaces.__contains__, (args.net_device or "lo").split(",")):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    dist.init_process_group("gloo")
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    with TransferEngine(net_device=args.net_device, require=["UCX"]) as engine, meeting(args.registry) as meet:
        with torch.no_grad():
            if dist.get_rank() == 0:
                tokens = prefill(engine, model, prompt, args.tokens, meet)
            else:
                tokens = decode(engine, model, args.tokens, meet)
                print(f"decode: {tokenizer.decode(tokens)!r}", flush=True)
        alone, disaggregated = exchange(json.dumps(tokens).encode(), timeout=300)
    if alone != disaggregated:
        raise SystemExit(f"the tokens differ: {alone.decode()} alone, {disaggregated.decode()} disaggregated")
    if dist.get_rank() == 1:
        print(f"the same {len(tokens)} tokens as one process gives alone")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

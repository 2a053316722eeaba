"""Engines that cut one model in different ways, and load each other's blocks."""

import itertools
import logging
import re
import time

import pytest
import torch
import vllm

from blockmgr.bench.suites.engines.server import FOR_PREFILL, blockmgr_flags
from blockmgr.integrations.vllm import pages
from blockmgr.integrations.vllm.places import Place
from tests.engines.client import ONE_PROCESS, ask, ready
from tests.engines.driver import Engine
from tests.engines.layers import DENSE, FULL, HOST, MLA, MODELS, PROMPT, disk, layers
from tests.tiny_models import tiny_model, tokens

FP8 = layers(FULL.but(dtype=torch.float8_e4m3fn))
LATENT = layers(MLA.but(max_tp_shards=1), MLA.but(head_size=132, dtype=torch.uint8, max_tp_shards=1))


def hits(model, specs, path, one, other):
    """What each of two engines loads of the other's prompt. The driver's model checks every page that it reads."""
    options = {"blocks": 80, "backend": "FLASH_ATTN", "extra": HOST | {"registry": str(path)}}
    with Engine(model, specs, **options | one) as first, Engine(model, specs, **options | other) as second:
        assert first.run(PROMPT) == second.run(PROMPT[::-1]) == 0
        return second.run(PROMPT), first.run(PROMPT[::-1])


@pytest.mark.parametrize(
    ("specs", "options", "sizes"),
    [
        *((DENSE, {"layout": layout}, (1, 2)) for layout in ("LBHNC", "LBNHC", "BLHNC", "BLNHC", "BHLNC")),
        (DENSE, {"kernel_block": 8}, (1, 2)),
        (DENSE, {"layout": "LBNHC"}, (1, 4)),
        (DENSE, {}, (2, 4)),
        (MODELS["sliding and full"], {}, (1, 2)),
        (FP8, {"scale": lambda rank: 0.5}, (1, 2)),
        (LATENT, {"layout": "BLHNC", "backend": "TRITON_MLA"}, (1, 4)),
    ],
)
def test_pages_of_any_order_and_kind_come_from_another_tp_size(llama, tmp_path, specs, options, sizes):
    assert hits(llama, specs, tmp_path, *(options | {"ranks": size} for size in sizes)) == (128, 128)


@pytest.mark.parametrize(
    ("specs", "one", "other"),
    [
        (DENSE, {"layout": "LBNHC"}, {}),
        (DENSE, {"backend": "TRITON_ATTN"}, {}),
        (DENSE, {"backend": "A_PLUGINS"}, {"backend": "A_PLUGINS"}),
        (FP8, {"scale": lambda rank: 0.5}, {}),
        (layers(MLA), {}, {"backend": "TRITON_MLA"}),
        (MODELS["state and full"], {}, {}),
    ],
)
def test_what_is_not_known_to_be_equal_stays_within_its_split(llama, tmp_path, specs, one, other):
    assert hits(llama, specs, tmp_path / "unlike", one, other | {"ranks": 2}) == (0, 0)
    assert min(hits(llama, specs, tmp_path / "alike", *[other | {"ranks": 2}] * 2)) > 0


def test_a_layer_whose_ranks_disagree_has_no_place():
    def claims(scale):
        return {name: pages._LayerClaim("kind", Place(2, 1, each)) for name, each in (("a", "1.0"), ("b", scale))}

    model = pages._agreed([claims("0.5"), claims("0.25"), claims("0.5")])
    assert [isinstance(claim.place, Place) for claim in model.values()] == [True, False]


def test_a_directory_whose_keys_cover_the_split_still_hits_and_others_do_not_follow(
    llama, tmp_path, monkeypatch, caplog
):
    def start(ranks=2, version=1):
        options = disk(tmp_path) | {"weight_version": version}
        return Engine(llama, DENSE, ranks=ranks, blocks=80, backend="FLASH_ATTN", extra=options)

    monkeypatch.setattr(logging.getLogger("blockmgr"), "handlers", [caplog.handler])
    with monkeypatch.context() as patch:
        patch.setattr(pages, "holds_blocks", lambda *_: True)
        with start() as engine:
            assert engine.run(PROMPT) == 0
    caplog.clear()
    for other in ({"ranks": 1}, {"version": 2}):
        with start(**other) as engine:
            assert engine.run(PROMPT) == 0 and "blockmgr 0.1" not in caplog.text
    with start() as engine:
        assert engine.run(PROMPT) == 128 and "blockmgr 0.1" in caplog.text


TP2, PP2 = ("--tensor-parallel-size", "2"), ("--pipeline-parallel-size", "2")
WINDOWS = {"num_hidden_layers": 4, "sliding_window": 48, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]}
LATENT_KV = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32, "q_lora_rank": None}
LATENT_KV |= {"head_dim": 64, "num_key_value_heads": 4, "first_k_dense_replace": 2, "initializer_range": 0.05}
# As in the real models. With plain rotary embeddings, vLLM's answers on a CPU depend on the split.
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}
SERVED = {
    "sliding and full layers": ("ministral", WINDOWS, ("--num-gpu-blocks-override", "80"), [TP2, PP2]),
    "a head that ranks replicate": ("llama", {"num_key_value_heads": 1}, (), [TP2]),
    "MLA": ("deepseek_v2", LATENT_KV | {"rope_parameters": YARN}, ("--block-size", "16"), [TP2]),
}


def written(server, tier, least=0):
    """Figures travel with the engine's steps, so this keeps it stepping."""
    deadline = time.monotonic() + 60
    while (found := server.metric("blockmgr_stored_bytes_total", tier=tier)) < least:
        assert time.monotonic() < deadline, found
        ask(server, [5], 1)
    return found


@pytest.mark.parametrize("case", SERVED)
def test_real_servers_of_unlike_splits_answer_from_each_others_blocks(launch, tmp_path, case):
    kind, changes, flags, splits = SERVED[case]
    if vllm.__version_tuple__[:2] == (0, 32):  # On a CPU, its own pipeline fails the first request.
        splits = [TP2]
    tiny_model(kind, **changes).save_pretrained(model := tmp_path / "model")
    store = {"shared": (tmp_path / "store").as_uri(), "shared_bytes": "1GiB"}
    cache = [*flags, *blockmgr_flags(host_bytes="16MiB", registry=tmp_path / "registry", **store)]
    plain, *servers = ready(
        *(launch(model, *each, env=ONE_PROCESS) for each in (flags, cache)),
        *(launch(model, *cache, *split) for split in splits),
    )
    whole = 0  # The bytes of a prompt's blocks, as the server with one rank stores them.
    for seed, (tier, pair) in enumerate(itertools.product(("peers", "shared"), itertools.permutations(servers, 2))):
        (first, second), prompt = pair, tokens(300, seed)
        hits, stored = second.metric("blockmgr_hit_blocks_total", tier=tier), written(first, "shared")
        ask(first, prompt, 1, kv_transfer_params={"do_remote_decode": True})
        whole = whole or written(first, "host", 1)
        assert written(first, "shared", stored + whole) == stored + whole
        if tier == "shared":
            first.reset(connector=True)
        answer = ask(second, prompt, 4)  # More would fill a block, whose store might be counted in a later round.
        assert answer.cached == 288 and answer.agrees_with(ask(plain, prompt, 4))
        assert second.metric("blockmgr_hit_blocks_total", tier=tier) > hits
    for seed, (prefiller, decoder) in enumerate(itertools.permutations(servers, 2), 100):
        prompt = tokens(300, seed)
        params = prefiller.complete(prompt, 1, kv_transfer_params=FOR_PREFILL)["kv_transfer_params"]
        answer = ask(decoder, prompt, kv_transfer_params=params)
        assert answer.cached == 299 and answer.agrees_with(ask(plain, prompt))
    for server in (plain, *servers):
        assert "hand-off" not in server.log.read_text()
        assert not re.search("WARNING.*shares no blocks", server.log.read_text())
        server.stop()

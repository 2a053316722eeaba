"""The engine's blocks on a GPU: every copy, however late it starts, keeps its place in the caller's stream."""

import pytest

from blockmgr.layouts import device
from blockmgr.transfer.testing.sleep import CudaSleep
from tests.blockmgr.cache.rig import LAYERS, make_cache, make_kv, prompt, put
from tests.gpus import gpu, standin  # noqa: F401


def fill(kv, blocks, value):
    for layer in range(LAYERS):
        kv.view(layer)[blocks] = value


def values(kv, blocks):
    return {value for layer in range(LAYERS) for value in kv.view(layer)[blocks].unique().tolist()}


@pytest.mark.parametrize("own_stream", [False, True])
@pytest.mark.parametrize("tiers", [{"host": 4}, {"disk": 4}], ids=str)
def test_a_store_waits_for_the_work_that_computes_its_blocks(tmp_path, gpu, tiers, own_stream):  # noqa: F811
    kv = make_kv(8, device=True)
    with make_cache(kv, path=tmp_path, **tiers) as cache:
        keys, stream = cache.keys(prompt(1, 2)), gpu.stream() if own_stream else None
        CudaSleep().launch(0.1, stream)
        gpu.enqueue(stream, lambda: fill(kv, [0, 1], 7))
        assert cache.store(keys, [0, 1], stream=stream).wait() == cache.load(keys, [2, 3]).wait() == 2
        assert values(kv, [2, 3]) == {7}


@pytest.mark.parametrize("prefetch", [False, True])
def test_a_load_comes_after_earlier_work_and_before_the_layers_that_wait_for_it(tmp_path, gpu, prefetch):  # noqa: F811
    with make_cache(make_kv(), disk=4, path=tmp_path) as cache:
        keys = cache.keys(prompt(1, 2))
        put(cache, keys)
        stored = cache.groups[0].layout
    kv = make_kv(8, device=True)
    with make_cache(kv, host=4, disk=4, path=tmp_path) as cache:
        for _ in ("from disk", "from host memory"):
            stream = gpu.stream()
            CudaSleep().launch(0.1, stream)
            gpu.enqueue(stream, lambda: fill(kv, slice(None), 7))
            if prefetch:
                cache.prefetch(keys)
            handle = cache.load(keys, [0, 1], by_layer=True, stream=stream)
            for layer in range(LAYERS):
                handle.stream_wait(stream, layer)
                gpu.enqueue(stream, lambda view=kv.view(layer): view[4:6].copy_(view[:2]))  # noqa: B008
            assert handle.wait() == 2
            device.synchronize(0, stream)
            assert all(kv.view(layer)[4:6].cpu().equal(stored.view(layer)[:2]) for layer in range(LAYERS))
            assert cache.prefetch(keys).wait() == 2

"""One real server with one flag. This is the engine test that CI runs."""

from blockmgr.bench.suites.engines.server import blockmgr_flags
from tests.damage import block_files, flip_a_bit
from tests.engines.client import ask, ready
from tests.tiny_models import tokens


def test_a_server_answers_from_disk_as_it_did_cold_and_recomputes_a_corrupt_block(launch, llama, tmp_path):
    (server,) = ready(launch(llama, *blockmgr_flags(host_bytes=0, disk_dir=tmp_path, disk_bytes="4MiB")))
    prompt = tokens(300, 0)
    cold = ask(server, prompt)
    server.reset()
    warm = ask(server, prompt)
    assert (cold.cached, warm.cached) == (0, 288)
    assert warm.agrees_with(cold)
    assert server.metric("blockmgr_hit_blocks_total", tier="disk") == 9

    server.reset()
    flip_a_bit(*block_files(tmp_path))
    assert ask(server, prompt).agrees_with(cold)
    assert server.metric("blockmgr_corrupt_blocks_total", tier="disk") == 1

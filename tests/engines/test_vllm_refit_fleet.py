"""Several real servers follow one trainer and outlive it, against fresh servers on the same weights."""

import json
import re
import shutil
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from blockmgr import FleetRefitError, Publisher, RefitError, UnavailableError
from blockmgr.bench.suites.engines.server import blockmgr_flags, free_port
from blockmgr.integrations.vllm import refit, trainer
from blockmgr.weights.discovery import ModelDirectory
from tests.engines.client import ONE_PROCESS, ask, ready
from tests.tiny_models import tiny_model, tokens

PROMPT, BACKEND = tokens(300, 0), ("--weight-transfer-config", '{"backend": "blockmgr"}')
OLD, NEW = (tiny_model(seed=seed).state_dict() for seed in (0, 1))
FOR_EVER = 10_000  # Longer than a test may take.


class Fleet:
    """All of its servers have one command line. The first two start before anything is published."""

    def __init__(self, launch, folder):
        self.launch, self.registry, self.checkpoint, self.bare = launch, folder / "job", folder / "old", folder / "bare"
        tiny_model(seed=0).save_pretrained(self.checkpoint)
        tiny_model(seed=1).save_pretrained(folder / "new")
        shutil.copytree(self.checkpoint, self.bare, ignore=shutil.ignore_patterns("*.safetensors"))
        self.servers = [self.start(self.checkpoint), self.start(self.checkpoint)]
        *_, fresh = ready(*self.servers, launch(folder / "new", env=ONE_PROCESS))
        self.old, self.new = ask(self.servers[0], PROMPT), ask(fresh, PROMPT)
        fresh.stop()
        assert self.old.tokens != self.new.tokens

    def start(self, model, *flags, **options):
        options = json.dumps({"registry": str(self.registry), "model": "policy", **options})
        loader = "--load-format", "blockmgr", "--model-loader-extra-config", options
        cache = blockmgr_flags(host_bytes="4MiB", registry=self.registry)
        return self.launch(model, *BACKEND, *loader, *cache, *flags)

    def publisher(self, **options):
        return Publisher(self.registry, model="policy", timeout=FOR_EVER, **options)

    def refit(self, servers, **options):
        return refit([server.url for server in servers], self.registry, model="policy", timeout=FOR_EVER, **options)


@pytest.fixture(scope="module")
def fleet(launch, tmp_path_factory):
    return Fleet(launch, tmp_path_factory.mktemp("fleet"))


def label(server):
    with urllib.request.urlopen(f"{server.url}/weight_info") as reply:
        return json.load(reply)["weight_version"]


def test_one_call_refits_every_server_and_reports_the_one_that_is_down(fleet):
    urls, down = [server.url for server in fleet.servers], f"http://127.0.0.1:{free_port()}"
    with fleet.publisher() as publisher:
        publisher.publish(NEW, version=1)
        assert fleet.refit(fleet.servers) == dict.fromkeys(urls, 1)
        assert all(ask(server, PROMPT).agrees_with(fleet.new) for server in fleet.servers)
        publisher.publish(OLD, version=2)
        with pytest.raises(FleetRefitError, match="1 of 3") as caught:
            refit([down, *urls], fleet.registry, model="policy")
    assert (caught.value.versions, list(caught.value.errors)) == (dict.fromkeys(urls, 2), [down])
    assert all(ask(server, PROMPT).agrees_with(fleet.old) for server in fleet.servers)


@pytest.mark.parametrize("running", ["finish", "continue"])
def test_a_running_request_finishes_on_the_old_weights_or_continues_on_the_new(fleet, running):
    server, prompt, length = fleet.servers[0], PROMPT[:8], 150
    with fleet.publisher() as publisher, ThreadPoolExecutor(1) as thread:
        publisher.publish(OLD, version=1)
        fleet.refit([server])
        undisturbed = ask(server, prompt, length).tokens
        publisher.publish(NEW, version=2)
        # The request starts when the fetch has ended, so that it cannot end first.
        with pytest.MonkeyPatch.context() as patch:
            install, asked = trainer._install, []

            def under_a_request(*args):
                body = {"prompt": prompt, "max_tokens": length, "temperature": 0, "ignore_eos": True}
                reply = server.open("/v1/completions", **body, stream=True, return_token_ids=True)
                first = reply.readline()
                asked.append(thread.submit(lambda: [first, *reply]))
                install(*args)

            patch.setattr(trainer, "_install", under_a_request)
            fleet.refit([server], running=running)
    events = [json.loads(line[5:]) for line in asked[0].result() if line.startswith(b"data: {")]
    answer = [token for event in events for token in event["choices"][0]["token_ids"]]
    if running == "finish":
        assert answer == undisturbed
    else:
        turn = next(at for at in range(length) if answer[at] != undisturbed[at])
        assert turn > 0 and answer[turn:][:8] == ask(server, prompt + answer[:turn]).tokens


def test_a_server_that_is_held_back_holds_up_no_trainer_and_catches_up_by_a_delta_once_that_has_gone(fleet):
    ahead, held = fleet.servers
    nudged = NEW | {"model.norm.weight": NEW["model.norm.weight"] * 2}
    with fleet.publisher(payload="delta") as publisher:
        publisher.publish(OLD, version=1)
        fleet.refit(fleet.servers)
        for version, weights in ((2, NEW), (3, nudged)):
            publisher.publish(weights, version=version)
            fleet.refit([ahead])
            publisher.wait_for_readers()
        assert ask(held, PROMPT).agrees_with(fleet.old)
        fleet.refit([held])
        publisher.publish(NEW, version=4)
        fleet.refit([ahead])
    directory = ModelDirectory(fleet.registry, "policy")
    with directory.registry:
        assert directory.registry.wait_until(lambda: directory.head() is None, timeout=60)
    with pytest.raises(RefitError, match=r"version 2 of 'policy' is gone"):
        refit(held.url, fleet.registry, model="policy", version=2, timeout=FOR_EVER)
    assert not ask(held, PROMPT).agrees_with(fleet.new)
    assert fleet.refit([held]) == {held.url: 4}
    assert ask(held, PROMPT).agrees_with(fleet.new)
    assert re.search(r"installed version 4, with \d+ bytes from: delta", held.log.read_text())


def test_a_restarted_server_and_a_new_replica_start_from_a_running_one_and_share_its_kv(fleet):
    running, restarted = fleet.servers
    with fleet.publisher() as publisher:
        publisher.publish(NEW, version="last")
        fleet.refit([running])
    restarted.stop()
    assert ask(running, PROMPT).cached == 0
    started = fleet.start(fleet.checkpoint), fleet.start(fleet.bare, "--tensor-parallel-size", "2")
    for server in ready(*started):
        answer = ask(server, PROMPT)
        assert answer.agrees_with(fleet.new) and label(server) == "last"
        assert answer.cached == 288
    started[1].stop()
    fleet.servers[1] = started[0]
    with fleet.publisher() as publisher:
        publisher.publish(OLD, version="next")
        fleet.refit(fleet.servers)
    assert ask(started[0], PROMPT).agrees_with(fleet.old)


def test_a_misspelt_option_stops_the_start_before_the_model_loads(fleet):
    with pytest.raises(UnavailableError, match="did you mean 'version'"):
        ready(fleet.start(fleet.bare, verison=3))

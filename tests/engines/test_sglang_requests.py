"""What a request asks of the cache, in SGLang's real Engine, judged by the files and by later engines' answers."""

import math
import socket
import time

import httpx
import numpy as np
import pytest
import tokenizers
import transformers

from blockmgr.cache.keys import tenant_of
from blockmgr.cache.tiers.disk.survey import survey
from blockmgr.cache.tiers.shared.names import ObjectName, parse_name
from blockmgr.cli.main import main
from tests.engines.sglang_engine import PAGE, RELEASES, Engines
from tests.tiny_models import VOCABULARY, tiny_model, tokens

SKIP = {"blockmgr.ttl": 0}
PROMPT = tokens(10 * PAGE + 3, 0)  # It takes three chunks.
BRANCH = PROMPT[: 3 * PAGE] + tokens(2 * PAGE + 3, 1)
sweep = pytest.mark.sweep


@pytest.fixture(scope="module", params=RELEASES)
def engines(request, tmp_path_factory):
    engines = Engines(request.param, tmp_path_factory.mktemp("sglang"))
    yield engines
    engines.close()


class Files:
    def __init__(self, folder):
        self.folder = folder
        self.store = {"shared": folder / "store", "shared_bytes": "256MiB"}
        self.tiers = self.store | {"host_bytes": "4MiB", "disk_dir": folder / "disk", "disk_bytes": "16MiB"}

    def labels(self, salt, pool="kv"):
        """Of a tenant's pages on each rank's disk."""
        ranks = sorted(self.folder.glob(f"disk/{pool}-0/rank-*"))
        labels = [survey(str(rank))[0].entries.labels for rank in ranks]
        return [each[each["tenant"] == tenant_of(salt)] for each in labels]

    def pages(self, salt):
        """How many a tenant has, which must be the same on every disk and in the store."""
        (count,) = set(map(len, self.labels(salt)))
        names = [parse_name(path.name) for path in self.folder.glob("store/*/*/*/*")]
        own = [name for name in names if isinstance(name, ObjectName) and name.tenant == tenant_of(salt)]
        assert sum(name.blocks for name in own) >= count and bool(own) == bool(count)
        return count

    def hours(self, salt):
        """For each page, the hours that it has left, the most first."""
        return sorted(np.round((self.labels(salt)[0]["expires"] - time.time()) / 3600).tolist(), reverse=True)

    def kept(self, salt):
        return int(self.labels(salt)[0]["keep"].sum())


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


def cached(reply):
    return reply["meta_info"]["cached_tokens"]


def hint(kind, **payload):
    action = {"action_id": "1", "action_type": kind, "action_version": "1.0", "payload": payload}
    return {"protocol_version": "0.1", "message_id": "1", "actions": [action]}


class TestOneEngine:
    """The tests keep apart by their salts."""

    @pytest.fixture(scope="class")
    @staticmethod
    def files(engines, llama, tmp_path_factory):
        files = Files(tmp_path_factory.mktemp("files"))
        with engines.start(llama, files.tiers | {"control": files.folder / "control"}):
            yield files

    @pytest.mark.parametrize(
        ("fields", "pages"),
        [
            (None, 11),
            ({"thinking_budget": 5}, 11),
            (SKIP, 0),
            ({"lmcache.skip_save": True}, 0),
            ({"kv_transfer_params": {"max_offload_tokens": 0}}, 0),
            ({"max_offload_tokens": 5 * PAGE + 7}, 5),
            ({"blockmgr.tll": 60}, 0),
            ({"blockmgr.ttl": "soon"}, 0),
            ({"lmcache.tag.user": "a"}, 0),
        ],
        ids=str,
    )
    def test_fields_decide_what_is_stored_of_a_prompt_and_its_answer(self, engines, files, fields, pages):
        engines.generate(PROMPT, fields, new=PAGE, cache_salt=str(fields))
        assert files.pages(str(fields)) == pages

    def test_a_hint_keeps_a_request_out(self, engines, files):
        engines.generate(PROMPT, cache_salt="hint", kv_hints=hint("cpu.invalidate", scope="request"))
        assert files.pages("hint") == 0

    def test_others_store_just_what_they_share_with_a_skipped_request(self, engines, files):
        engines.generate(PROMPT, SKIP, cache_salt="shared")
        assert cached(engines.generate(BRANCH, cache_salt="shared")) == 3 * PAGE
        assert files.pages("shared") == 5
        engines.generate(PROMPT, SKIP, cache_salt="shared")
        assert files.pages("shared") == 5
        engines.generate(PROMPT, cache_salt="shared")
        assert files.pages("shared") == 12

    @pytest.mark.parametrize("order", [1, -1])
    def test_requests_of_one_batch_keep_their_own_terms(self, engines, files, order):
        salt = f"batch {order}"
        engines.generate([PROMPT, BRANCH][::order], [SKIP, None][::order], new=4, cache_salt=salt)
        assert files.pages(salt) == 5

    def test_a_page_lives_as_long_as_the_longest_of_its_requests_asks(self, engines, files):
        engines.generate(PROMPT, {"blockmgr.ttl": 3600}, cache_salt="ttl")
        assert files.hours("ttl") == [1] * 10
        engines.generate(PROMPT[: 6 * PAGE + 1], {"blockmgr.ttl": 7200}, cache_salt="ttl")
        engines.generate(PROMPT, {"blockmgr.ttl": 60}, cache_salt="ttl")
        assert files.hours("ttl") == [2] * 6 + [1] * 4
        engines.generate(BRANCH, cache_salt="ttl")
        assert files.hours("ttl") == [math.inf] * 5 + [2] * 3 + [1] * 4

    def test_a_prefix_that_is_stored_already_is_kept_until_an_operator_ends_that(self, engines, files):
        engines.generate(PROMPT, new=PAGE, cache_salt="keep")
        for keep, pages in [(False, 0), (2 * PAGE, 2), (True, 10)]:
            engines.generate(PROMPT, {"blockmgr.keep": keep}, new=PAGE, cache_salt="keep")
            assert files.kept("keep") == pages
        assert main(["control", str(files.folder / "control"), "--unkeep"]) == 0
        engines.generate(PROMPT, {"blockmgr.ttl": 60}, cache_salt="keep")
        assert files.kept("keep") == 0

    def test_a_skipped_request_does_not_bring_back_what_was_forgotten(self, engines, files):
        for salt in ("gone", "stays"):
            engines.generate(PROMPT, cache_salt=salt)
        engines.call("flush_cache", {})
        assert main(["control", str(files.folder / "control"), "--forget", "gone"]) == 0
        engines.generate(PROMPT, SKIP, cache_salt="gone")
        assert (files.pages("gone"), files.pages("stays")) == (0, 10)

    def test_loads_are_limited_and_give_the_computed_answer(self, engines, files):
        engines.generate(PROMPT, SKIP, cache_salt="load")
        answer = engines.generate(PROMPT, new=8, cache_salt="load")["output_ids"]  # It hands the pages over again.
        for fields, pages in [({"lmcache.skip_load": True}, 0), ({"max_load_tokens": 4 * PAGE + 5}, 4), (SKIP, 10)]:
            engines.call("flush_cache", {})
            reply = engines.generate(PROMPT, fields, new=8, cache_salt="load")
            assert (cached(reply), reply["output_ids"]) == (pages * PAGE, answer)

    def test_no_page_is_stored_before_its_copy_to_the_host_has_ended(self, engines, files):
        prompt = tokens(20 * PAGE + 1, 2)
        answer = engines.generate([prompt] * 2, [None] * 2, new=8, cache_salt="slow")[0]["output_ids"]
        engines.call("flush_cache", {})
        reply = engines.generate(prompt, new=8, cache_salt="slow")
        assert (cached(reply), reply["output_ids"]) == (20 * PAGE, answer)

    def test_a_retracted_request_keeps_its_terms(self, engines, files):
        sampling = [{"temperature": 0, "max_new_tokens": 130, "custom_params": each} for each in (None, SKIP) * 2]
        salts = [f"retracted {number}" for number in range(4)]
        prompts = [tokens(2 * PAGE, seed) for seed in range(4)]
        replies = engines.call("generate", {"input_ids": prompts, "sampling_params": sampling, "cache_salt": salts})
        engines.settle()
        assert any(reply["meta_info"]["num_retractions"] for reply in replies)
        whole = [2 + (len(reply["output_ids"]) - 1) // PAGE for reply in replies]
        assert list(map(files.pages, salts)) == [whole[0], 0, whole[2], 0]


TEXT = " ".join(f"w{token}" for token in PROMPT)
CHAT = {"model": "m", "messages": [{"role": "user", "content": TEXT}], "max_tokens": 1}
BODIES = {
    "/v1/completions": {"model": "m", "prompt": TEXT, "max_tokens": 1},
    "/v1/chat/completions": CHAT,
    "/v1/messages": CHAT,
    "/v1/responses": {"model": "m", "input": TEXT, "max_output_tokens": 3},
    "/api/generate": {"model": "m", "prompt": TEXT, "stream": False, "options": {"num_predict": 1}},
    "/generate": {"text": TEXT, "sampling_params": {"max_new_tokens": 1}},
}


class TestOverHttp:
    @pytest.fixture(scope="class")
    @staticmethod
    def files(tmp_path_factory):
        return Files(tmp_path_factory.mktemp("files"))

    @pytest.fixture(scope="class")
    @staticmethod
    def post(engines, files):
        tiny_model().save_pretrained(model := str(files.folder / "model"))
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{at}": at for at in range(VOCABULARY)}, "w0"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        template = "{% for message in messages %}{{ message['content'] }} {% endfor %}"
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(model)
        with socket.create_server(("127.0.0.1", 0)) as free:
            host, port = free.getsockname()
        options, env = files.tiers | {"control": files.folder / "control"}, {"SGLANG_PLUGINS": "blockmgr"}
        settings = {"host": host, "port": port, "skip_tokenizer_init": False, "skip_server_warmup": True}
        with (
            engines.start(model, options, env, served_model_name="m", **settings),
            httpx.Client(base_url=f"http://{host}:{port}", timeout=30, trust_env=False) as client,
        ):
            engines.call("listen", {})

            def post(path, **body):
                reply = client.post(path, json=BODIES.get(path, {}) | body)
                assert reply.is_success, reply.text
                engines.settle()
                return reply

            yield post

    @pytest.mark.parametrize("path", BODIES)
    @pytest.mark.parametrize(
        ("fields", "pages"),
        [
            ({}, 10),
            ({"custom_params": SKIP}, 0),
            ({"kv_transfer_params": {"max_offload_tokens": 2 * PAGE, "kv_load_tiers": [{"medium": "CPU"}]}}, 2),
            ({"kv_transfer_params": '{"max_offload_tokens": 0}'}, 0),
            ({"lmcache.skip_save": True}, 0),
            ({"custom_params": {"blockmgr.body": "[" * 9999}}, 0),
            ({"kv_hints": hint("cpu.invalidate", scope="request")}, 0),
        ],
        ids=["none", "custom_params", "kv_transfer_params", "unreadable", "bare", "not ours", "kv_hints"],
    )
    def test_every_endpoint_takes_the_fields_wherever_they_are_put(self, post, files, request, path, fields, pages):
        post(path, cache_salt=request.node.name, **fields)
        assert files.pages(request.node.name) == pages

    @pytest.mark.parametrize("more", [{"n": 2}, {"stream": True}, {"prompt": [TEXT, TEXT[: len(TEXT) // 2]]}], ids=list)
    @pytest.mark.parametrize("place", ["custom_params", "kv_transfer_params"])
    def test_they_hold_for_each_part_of_a_request(self, post, files, request, place, more):
        post("/v1/completions", cache_salt=request.node.name, **{place: {"max_offload_tokens": PAGE}}, **more)
        assert files.pages(request.node.name) == 1

    def test_a_tenant_keeps_a_prefix_gets_its_hit_and_is_forgotten(self, post, files):
        ask = {"cache_salt": "tenant-7", "max_tokens": 8, "temperature": 0}
        fields = {"custom_params": {"blockmgr.ttl": 3600}, "kv_transfer_params": {"blockmgr.keep": 2 * PAGE}}
        answer = post("/v1/chat/completions", **ask, **fields).json()["choices"][0]["message"]["content"]
        assert (files.hours("tenant-7"), files.kept("tenant-7")) == ([1] * 10, 2)
        post("/flush_cache")
        reply = post("/generate", cache_salt="tenant-7", sampling_params={"max_new_tokens": 8, "temperature": 0}).json()
        assert (cached(reply), reply["text"]) == (10 * PAGE, answer)
        post("/flush_cache")
        assert main(["control", str(files.folder / "control"), "--forget", "tenant-7"]) == 0
        assert files.pages("tenant-7") == 0
        assert cached(post("/generate", cache_salt="tenant-7").json()) == 0


@pytest.mark.parametrize("mode", ["cache", pytest.param("buffer_only", marks=sweep)])
def test_the_default_time_to_live_counts_from_the_last_request(engines, llama, files, mode):
    with engines.start(llama, files.tiers | {"ttl": 3600}, hicache_host_memory_mode=mode):
        engines.generate(PROMPT, cache_salt="tenant")
        first = files.labels("tenant")[0]["expires"].max()
        time.sleep(2.1)  # Expiries are rounded to seconds.
        engines.generate(PROMPT, cache_salt="tenant")
        assert (files.labels("tenant")[0]["expires"] > first).tolist() == [True] * 10


@pytest.mark.parametrize(
    "settings",
    [
        {"hicache_write_policy": "write_back"},
        pytest.param({"hicache_host_memory_mode": "buffer_only"}, marks=sweep),
        pytest.param({"hicache_write_policy": "write_through_selective"}, marks=sweep),
        pytest.param({"env": {"SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python"}}, marks=sweep),
        pytest.param({"tp_size": 2}, marks=sweep),
        pytest.param({"pp_size": 2}, marks=sweep),
    ],
    ids=str,
)
def test_terms_hold_whenever_and_wherever_sglang_writes(engines, llama, files, settings):
    def run(prompt, fields=None):
        for _ in range(2):  # The selective policy writes what is used twice.
            reply = engines.generate(prompt, fields, new=4, cache_salt="tenant")
        engines.settle(evict="write_back" in settings.values())
        return reply

    with engines.start(llama, files.tiers, **settings):
        run(PROMPT, SKIP)
        assert files.pages("tenant") == 0
        answer = run(BRANCH, {"blockmgr.ttl": 3600})["output_ids"]
        assert files.hours("tenant") == [1] * 5
        run(BRANCH, {"blockmgr.ttl": 7200, "blockmgr.keep": PAGE})
        assert (files.hours("tenant"), files.kept("tenant")) == ([2] * 5, 1)
    with engines.start(llama, files.store):
        reply = engines.generate(BRANCH, new=4, cache_salt="tenant")
        assert (cached(reply), reply["output_ids"]) == (5 * PAGE, answer)


@sweep
@pytest.mark.parametrize("split", ["tp_size", "pp_size"])
def test_ranks_hand_over_alike_while_requests_overlap(engines, llama, files, split):
    """If one wrote a node more often than another, SGLang would never be idle again."""
    prompts = [PROMPT[: (2 + number % 5) * PAGE] + tokens(2 * PAGE + 1, number) for number in range(1, 13)]
    fields = [None, {"blockmgr.ttl": 60}, SKIP, {"blockmgr.keep": True}] * 3
    with engines.start(llama, files.tiers | {"ttl": 3600}, **{split: 2}):
        answers = [reply["output_ids"] for reply in engines.generate(prompts, fields, new=4)]
        engines.call("flush_cache", {})
        replies = [engines.generate(prompt, new=4) for prompt in prompts]
    assert [reply["output_ids"] for reply in replies] == answers
    whole = [cached(reply) == len(prompt) - 1 for reply, prompt in zip(replies, prompts, strict=True)]
    assert whole == [each is not SKIP for each in fields]


def test_a_hit_in_the_shared_store_goes_on_from_one_in_sglangs_pools(engines, llama, files):
    with engines.start(llama, files.store):
        answer = engines.generate(PROMPT, new=4)["output_ids"]
    with engines.start(llama, files.store):
        engines.generate(PROMPT[: 3 * PAGE + 1], {"lmcache.skip_load": True} | SKIP)
        reply = engines.generate(PROMPT, new=4)
        assert (cached(reply), reply["output_ids"]) == (10 * PAGE, answer)


@pytest.mark.parametrize(
    ("first", "second"), [({"pp_size": 2}, {}), pytest.param({"tp_size": 2}, {"pp_size": 2}, marks=sweep)], ids=str
)
def test_engines_with_other_stages_give_the_same_answer_from_the_store(engines, files, tmp_path, first, second):
    tiny_model(num_hidden_layers=3).save_pretrained(model := str(tmp_path / "model"))
    replies = []
    for split in (first, second):
        with engines.start(model, files.store, **split):
            replies.append(engines.generate(PROMPT, new=8))
    assert list(map(cached, replies)) == [0, 10 * PAGE]
    assert replies[0]["output_ids"] == replies[1]["output_ids"]


@pytest.fixture
def hybrid(engines, tmp_path):
    if engines.release == "0.5.21":
        pytest.skip("it gives Gemma 2 one pool")
    trained = tiny_model(
        "gemma2", sliding_window=2 * PAGE, hidden_act="gelu_pytorch_tanh", final_logit_softcapping=None
    )
    trained.save_pretrained(model := str(tmp_path / "model"))
    return model


@sweep
def test_pages_that_wait_long_in_a_pool_far_larger_than_the_window_pool_are_stored(engines, files, hybrid):
    settings = {"max_total_tokens": 4096, "swa_full_tokens_ratio": 0.08, "hicache_write_policy": "write_back"}
    with engines.start(hybrid, files.tiers, {"NO_ATTENTION": "1"}, **settings):
        for salt in map(str, range(12)):
            engines.generate(PROMPT, cache_salt=salt)
        engines.settle(evict=True)
        assert [files.pages(str(salt)) for salt in range(12)] == [10] * 12


@sweep
def test_the_window_pool_of_a_hybrid_model_follows_the_terms(engines, files, hybrid):
    with engines.start(hybrid, files.tiers, swa_full_tokens_ratio=0.9):
        engines.generate(PROMPT, SKIP, cache_salt="tenant")
        assert files.pages("tenant") == len(files.labels("tenant", "swa")[0]) == 0
        answer = engines.generate(PROMPT, {"blockmgr.ttl": 3600}, new=4, cache_salt="tenant")["output_ids"]
        (windows,) = files.labels("tenant", "swa")
        assert len(windows) >= 2 and (windows["expires"] < time.time() + 3600).all()
        engines.call("flush_cache", {})
        reply = engines.generate(PROMPT, new=4, cache_salt="tenant")
        assert (cached(reply), reply["output_ids"]) == (10 * PAGE, answer)

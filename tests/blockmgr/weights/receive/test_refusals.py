"""An update gives the engine what a fresh one would have, or is refused by name with the old weights whole."""

import gc

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from blockmgr import BlockManager, ConfigError, LayoutConfig, PhysicalLayout, RefitError
from blockmgr.weights import Source
from blockmgr.weights.receive.coverage import covers
from tests.weights import assert_same, blank, common_error, groups, parts, together, weights

FP8 = torch.float8_e4m3fn


@pytest.fixture(params=["update", "load"])
def offer(request, job, tmp_path):
    """Makes tensors available, and returns the call that installs them."""

    def make(tensors, **options):
        if request.param == "update":
            job.publisher().publish(tensors, version=1)
            return lambda receiver: receiver.update(**options)
        save_file(tensors, tmp_path / "model.safetensors")
        return lambda receiver: receiver.load(tmp_path, **options)

    return make


def tied(*shape):
    return dict.fromkeys(["embed", "head"], torch.zeros(shape))


def ones(*shape, dtype=None):
    return torch.ones(shape).to(dtype)


def quantised():
    return {"q.weight": torch.zeros(2, 2, dtype=FP8), "q.weight_scale": torch.zeros(()), "norm": torch.zeros(2)}


REFUSED = {
    "an untied head": (tied(2), None, {"embed": ones(2), "head": -ones(2)}, False, "'embed' and 'head'"),
    "tied slices": (
        tied(2),
        {"embed": Source("w").narrow(0, 0, 2), "head": Source("w").narrow(0, 2, 2)},
        {"w": torch.arange(4.0)},
        False,
        "'embed' and 'head'",
    ),
    "a longer tensor": (
        {"w": torch.zeros(2)},
        {"w": Source("w").narrow(0, 0, 2)},
        {"w": ones(3)},
        False,
        "part of 'w'",
    ),
    "more experts": (
        {"e": torch.zeros(2)},
        {"e": Source("experts").shard(0, 0, 2).select(0, 0)},
        {"experts": ones(4, 2)},
        False,
        "part of 'experts'",
    ),
    "a bias": ({"w": torch.zeros(2)}, None, {"w": ones(2), "bias": ones(2)}, False, "none of 'bias'"),
    "an adapter's names": (
        {"w": torch.zeros(2), "lora.default": torch.zeros(2)},
        None,
        {"w": ones(2), "lora": ones(2)},
        True,
        "none of 'lora'",
    ),
    "no name in common": ({"w": torch.zeros(2)}, None, {"v": ones(2)}, True, "sets no tensor.*'v'"),
    "overflow": (
        {"a": torch.zeros(2), "w": torch.zeros(2).half()},
        None,
        {"a": ones(2), "w": torch.tensor([torch.inf, -7e4])},
        False,
        "'w' holds -70000",
    ),
    "no scale": (quantised(), None, {"q.weight": ones(2, 2, dtype=FP8)}, True, "without 'q.weight_scale'"),
    "only a scale": (quantised(), None, {"q.weight_scale": ones()}, True, "without 'q.weight'"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_would_compute_something_else_is_refused(job, offer, case):
    live, mapping, published, partial, complaint = REFUSED[case]
    receiver = job.receiver(live, mapping=mapping)
    with pytest.raises(RefitError, match=complaint):
        offer(published, partial=partial)(receiver)
    assert_same(live, blank(live))
    assert (receiver.usable, receiver.version) == (True, None)


def test_an_update_lists_what_it_wrote_left_and_skipped(job, offer):
    live = tied(2) | quantised()
    install = offer({"head": ones(2), "embed": ones(2), "norm": ones(2), "value.w": ones(1)}, partial=True)
    update = install(job.receiver(live, skip=["value.*"]))
    assert update.written == ("embed", "head", "norm")
    assert update.left == ("q.weight", "q.weight_scale")
    assert update.skipped == ("value.w",)
    assert live["head"].all()
    got = {}
    assert install(job.receiver(loader=got.update, skip=["value.*"])).written == tuple(sorted(got))
    assert sorted(got) == ["embed", "head", "norm"]


@pytest.mark.parametrize("ranks", [2, 3])
def test_stages_and_expert_ranks_take_everything_between_them(job, offer, ranks):
    published = {"experts": torch.rand(3, 2), **{f"layer{at}": torch.rand(2) for at in range(ranks)}}
    lives = [{"expert": torch.zeros(2), f"layer{rank}": torch.zeros(2)} for rank in range(ranks)]
    receivers = [
        job.receiver(lives[rank], mapping={"expert": Source("experts").select(0, rank)}, group=group)
        for rank, group in enumerate(groups(ranks))
    ]
    install = offer(published)
    if ranks == 2:
        assert "only part of 'experts'" in str(common_error(lambda _, receiver: install(receiver), receivers))
        assert not any(tensor.any() for live in lives for tensor in live.values())
    else:
        assert len({update.identity for update in together(lambda _, receiver: install(receiver), receivers)}) == 1
        assert_same(lives[1], {"expert": published["experts"][1], "layer1": published["layer1"]})


@pytest.mark.parametrize("staging", ["host", "in_place"])
def test_a_stage_may_have_no_part_in_a_partial_update(job, offer, staging):
    lives = [{"early": torch.zeros(2)}, {"late": torch.zeros(2)}]
    receivers = [job.receiver(live, group=group, staging=staging) for live, group in zip(lives, groups(2), strict=True)]
    install = offer({"late": ones(2)}, partial=True)
    first, second = together(lambda _, receiver: install(receiver), receivers)
    assert (first.written, second.written, first.identity) == ((), ("late",), second.identity)
    assert lives[1]["late"].all()


@settings(max_examples=100)
@given(st.data())
def test_slices_cover_a_tensor_exactly_when_painting_them_does(data):
    painted, slices = torch.zeros(data.draw(st.lists(st.integers(0, 3), max_size=3))), []
    for _ in range(data.draw(st.integers(0, 4))):
        cuts = [sorted(data.draw(st.tuples(st.integers(0, size), st.integers(0, size)))) for size in painted.shape]
        painted[tuple(slice(*cut) for cut in cuts)] = 1
        slices.append(([start for start, _ in cuts], [end - start for start, end in cuts]))
    assert covers(tuple(painted.shape), slices) == bool(painted.all())


def test_without_digests_tied_tensors_must_be_published_as_one(job, monkeypatch):
    monkeypatch.setenv("BLOCKMGR_WEIGHT_DIGESTS", "0")
    receiver = job.receiver(live := tied(2))
    job.publisher().publish({"embed": ones(2), "head": -ones(2)}, version=1)
    with pytest.raises(RefitError, match="'embed' and 'head' are tied here"):
        receiver.update()
    job.publisher().publish(dict.fromkeys(live, ones(2)), version=2)
    assert receiver.update().written == ("embed", "head")


def test_tensors_that_partly_share_memory_are_refused(job):
    embed = torch.zeros(4, 3)
    for head in (embed.T, embed[:3]):
        with pytest.raises(RefitError, match="'embed' and 'head' overlap"):
            job.receiver({"embed": embed, "head": head})
    job.receiver({"left": embed[:, :1], "right": embed[:, 1:]})


@pytest.mark.parametrize(("dtype", "value"), [(torch.float16, 65520.0), (torch.bfloat16, -3.4e38)])
def test_a_publisher_refuses_a_cast_that_overflows_and_its_last_version_stays(job, dtype, value):
    publisher, fits = job.publisher(dtype=dtype), torch.tensor([-torch.inf, torch.nan, 65519.0])
    publisher.publish({"w": fits}, version=1)
    with pytest.raises(RefitError, match=r"'w' holds .* overflows"):
        publisher.publish({"w": torch.tensor([0, torch.nan, value])}, version=2)
    job.receiver(live := {"w": torch.zeros(3, dtype=dtype)}).update(version=1)
    assert_same(live, {"w": fits.to(dtype)})


def test_a_publisher_does_not_round_the_scales_of_quantised_weights(job):
    published = {"q.weight": ones(2, 2, dtype=FP8), "q.weight_scale": torch.rand(()), "norm": torch.rand(2)}
    job.publisher(dtype=torch.bfloat16).publish(published, version=1)
    job.receiver(live := quantised()).update()
    assert_same(live, published | {"norm": published["norm"].bfloat16().float()})


def network(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).eval()


MOVES = {
    "converted and back": lambda model: model.double().float(),
    "assigned": lambda model: model.load_state_dict(network(2).state_dict(), assign=True),
    "a layer replaced": lambda model: model.__setitem__(0, torch.nn.Linear(4, 4)),
    "converted": lambda model: model.double(),
}


@pytest.mark.parametrize("move", MOVES)
def test_a_module_is_followed_and_its_stale_state_dict_is_refused(job, move):
    served, stale, publisher = network(), network(), job.publisher()
    following, holding = job.receiver(served), job.receiver(stale.state_dict())
    publisher.publish(network(1).state_dict(), version=1)
    following.update(), holding.update()
    _optimizer = list(stale.parameters())
    MOVES[move](served), MOVES[move](stale)
    publisher.publish(network(3).state_dict(), version=2)
    following.update()
    assert following.verify()
    x = torch.rand(2, 4).to(served[0].weight.dtype)
    assert torch.equal(served(x), network(3).to(x.dtype)(x))
    for call in (holding.update, holding.verify):
        with pytest.raises(RefitError, match=r"no longer uses the tensor that was given as '0\.weight'"):
            call()


@pytest.mark.parametrize("move", MOVES)
def test_a_state_dict_that_is_already_stale_is_refused_but_not_one_whose_module_has_gone(job, move):
    state = (served := network()).state_dict()
    MOVES[move](served)
    with pytest.raises(RefitError, match=r"no module uses the tensor that was given as '0\.weight'"):
        job.receiver(state)
    job.receiver(network().state_dict())


def test_a_plain_dict_whose_parameters_were_assigned_away_is_refused_while_their_module_lives(job):
    state = dict((served := network()).state_dict())
    MOVES["assigned"](served)
    with pytest.raises(RefitError, match="no module uses"):
        job.receiver(state)
    job.receiver(served.state_dict())
    del served
    gc.collect()
    job.receiver(state)


def test_a_rank_that_torchrun_started_is_one_before_it_has_a_process_group(job, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    job.publisher().publish(weights(), version=1)
    with pytest.raises(ConfigError, match="made before the process group"):
        job.receiver(parts(blank(weights()), 0, 1, 2)).update()
    assert job.receiver(blank(weights())).update().version == 1


def test_a_module_is_watched_in_a_frozen_heap_which_stays_frozen(job):
    served = network()
    gc.freeze()
    try:
        receiver = job.receiver(served.state_dict())
        assert not any(each is served for each in gc.get_objects())
    finally:
        gc.unfreeze()
    served.double().float()
    job.publisher().publish(network(1).state_dict(), version=1)
    with pytest.raises(RefitError, match="no longer uses"):
        receiver.update()


def test_a_module_that_moves_after_prepare_is_followed_or_must_prepare_again(job):
    receiver = job.receiver(served := network())
    job.publisher().publish(network(1).state_dict(), version=1)
    receiver.prepare()
    served.double().float()
    receiver.commit()
    assert_same(served.state_dict(), network(1).state_dict())
    receiver.prepare(version=1)
    served.double()
    with pytest.raises(RefitError, match="prepare it again"):
        receiver.commit()
    receiver.prepare(version=1)
    receiver.commit()
    assert_same(served.state_dict(), network(1).double().state_dict())


def test_a_module_whose_state_dict_is_a_copy_is_refused(job):
    served = network()
    served.register_state_dict_post_hook(lambda _, state, *rest: state.update({"0.bias": state["0.bias"].clone()}))
    with pytest.raises(RefitError, match=r"a copy of '0\.bias'"):
        job.receiver(served)


def cache_of(version):
    config = LayoutConfig(num_blocks=4, num_layers=1, outer_dim=2, page_size=4, inner_dim=8, dtype=torch.float16)
    kv = PhysicalLayout.builder(config).fully_contiguous().allocate_system().build()
    return BlockManager(kv, model="m", weight_version=version, host_bytes=1 << 20)


def test_a_cache_that_missed_a_version_of_an_adapter_shares_the_next(job):
    with cache_of("base") as eager, cache_of("base") as late, cache_of("base") as renamed:
        publisher, caches = job.publisher(), (eager, late, renamed)
        receivers = [job.receiver(weights(), cache=cache) for cache in caches]
        publisher.publish({"proj": weights(1)["proj"]}, version=1)
        for receiver in receivers[::2]:
            receiver.update(partial=True)
        renamed.set_weight_version("another base")
        publisher.publish({"proj": weights(2)["proj"]}, version=2)
        for receiver in receivers:
            receiver.update(partial=True)
        keys = [list(cache.keys(range(8))) for cache in caches]
    assert keys[0] == keys[1] != keys[2]


def test_an_adapter_is_named_for_the_base_that_it_lies_on(job, offer):
    install, keys, identities = offer({"proj": weights(9)["proj"]}, partial=True), [], []
    for base in (0, 0, 1):
        with cache_of(base) as cache:
            identities.append(install(job.receiver(weights(base), cache=cache)).identity)
            keys.append(list(cache.keys(range(8))))
    assert keys[0] == keys[1] != keys[2]
    assert identities[0] == identities[1] != identities[2]
    assert len({install(job.receiver(loader=list)).identity for _ in range(2)}) == 2


def test_engines_that_make_different_weights_of_one_version_have_different_names(job, offer):
    install = offer({"policy": ones(2), "reference": -ones(2)})
    options = [
        {"mapping": {"w": "policy"}, "skip": ["reference"]},
        {"mapping": {"w": "reference"}, "skip": ["policy"]},
        {"mapping": {"w": Source("policy").apply(torch.exp)}, "skip": ["reference"]},
    ]
    assert len({install(job.receiver({"w": torch.zeros(2)}, **each)).identity for each in options}) == 3


@pytest.mark.parametrize("staging", ["host", "in_place"])
def test_engines_share_a_name_only_if_their_mappings_and_hooks_give_the_same_weights(job, offer, staging):
    install, names = offer({"a": torch.rand(2, 2), "b": torch.rand(2, 2)}), {}

    def scaled(factor):
        return Source("a").apply(lambda tensor: tensor * factor)

    def rows(*order):
        return Source.cat([Source("a").narrow(0, at, 1) for at in order])

    mappings = [{}, {"a": "b", "b": "a"}, {"a": Source("a").transpose()}, {"b": Source("b").transpose()}]
    mappings += [{"a": rows(1, 0)}, {"a": scaled(2)}, {"a": scaled(3)}]
    mappings += [{"a": Source.cat([Source("a").shard(0, at, 2) for at in order])} for order in ((0, 1), (1, 0))]
    for number, mapping in [*enumerate(mappings)] * 2:
        live = {"a": torch.zeros(2, 2), "b": torch.zeros(2, 2)}
        assert (
            names.setdefault(install(job.receiver(live, mapping=mapping, staging=staging)).identity, number) == number
        )
    assert len(names) == len(mappings) + 2 * (staging == "in_place")  # There, hooks run after the name is given.


def test_a_name_does_not_depend_on_how_many_ranks_share_the_tensors(job, offer):
    install, names = offer({"q": torch.rand(2), "k": torch.rand(2)}), set()
    for size in (1, 2):
        fused = [Source.cat([Source(name).shard(0, rank, size) for name in "qk"]) for rank in range(size)]
        receivers = [
            job.receiver({"qk": torch.zeros(4 // size).half()}, mapping={"qk": source}, group=group)
            for source, group in zip(fused, groups(size), strict=True)
        ]
        names |= {update.identity for update in together(lambda _, receiver: install(receiver), receivers)}
    assert len(names) == 1

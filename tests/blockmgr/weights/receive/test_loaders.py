"""Loaders: those that plan their own slices, which the trainer casts, and the names of those that do not."""

import functools
import gc
import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from blockmgr import ConfigError, RefitError
from blockmgr.weights import Source
from blockmgr.weights.passes import Destination
from blockmgr.weights.receive.installer import Assembler, PlanningLoader
from blockmgr.weights.receive.mapping import View, decode_mapping, encode_mapping, recipe_of
from blockmgr.weights.receive.planner import Assembly, Placement, plan_placements
from blockmgr.weights.table import HOST
from tests.gpus import standin  # noqa: F401

DTYPES = {"a": torch.bfloat16, "b": torch.float16, "router": torch.float32, "wide": torch.float32, "c": torch.bfloat16}


class RightColumns(PlanningLoader):
    """Takes all but the first two columns of each tensor, in its own dtypes, and streams "extra"."""

    gpu = HOST

    def plan(self, catalog, skipped, partial):
        views = {name: View.of(catalog, name).narrow(1, 2, catalog.shape_of(name)[1]) for name in DTYPES}
        self.tensors = {name: torch.zeros(view.shape, dtype=DTYPES[name]) for name, view in views.items()}
        extra = View.of(catalog, "extra")
        streamed = plan_placements(catalog, [Placement(Assembly(("extra",), torch.float32, extra.shape, None), extra)])
        placements = [Placement(name, view, dtype=DTYPES[name]) for name, view in views.items()]
        return replace(plan_placements(catalog, placements), streamed=streamed)

    def review(self, plan, ranks):
        return ""

    def ready(self, plan, source, streamed, digest_of):
        self.streamed = dict(Assembler(plan.streamed).tensors(streamed))
        bases = np.array([tensor.data_ptr() for tensor in self.tensors.values()])
        moves, rows = plan.moves._replace(dst=plan.moves.dst + bases[plan.target]), np.arange(len(plan.target))
        return lambda: source.pull(Destination(rows, moves, np.full(len(rows), HOST), list(self.tensors.values())))

    def check(self, published):
        for name, tensor in self.tensors.items():
            assert torch.equal(tensor, published[name][:, 2:].to(DTYPES[name])), name
        assert torch.equal(self.streamed["extra"], published["extra"])


def masters():
    torch.manual_seed(0)
    shapes = {"a": (33, 7), "b": (5, 9), "router": (4, 6), "wide": (3, 5), "c": (900, 700), "extra": (8, 8)}
    return {name: torch.randn(shape).to(torch.bfloat16 if name == "wide" else None) for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("trainer", "staging"),
    [({}, "host"), ({"payload": "delta"}, "host"), ({"staging": "in_place"}, "in_place")],
    ids=str,
)
def test_only_the_cast_slices_travel(job, trainer, staging):
    publisher, published, loader = job.publisher(**trainer), masters(), RightColumns()
    receiver = job.receiver(loader=loader, staging=staging)
    for version in range(2):
        published["c"][version, 5] += 1
        publisher.publish(published, version=version)
        update = receiver.update()
        loader.check(published)
        share = sum(tensor.nbytes for tensor in loader.tensors.values()) + published["extra"].nbytes
        assert update.verified
        assert update.nbytes < share / 10 if version and "payload" in trainer else update.nbytes == share


def test_casts_for_a_receiver_make_no_call_that_waits_for_the_trainers_gpu(standin, job):  # noqa: F811
    publisher, loader = job.publisher(), RightColumns()
    receiver, published = job.receiver(loader=loader), {name: standin.tensor(t) for name, t in masters().items()}
    for version in range(2):
        gc.collect()
        standin.bindings.calls.clear()
        publisher.publish(published, version=version)
        receiver.update()
    loader.check(masters())
    assert not standin.bindings.calls["cuMemHostUnregister"]


def test_a_cast_that_overflows_is_refused_to_its_receiver_alone(job):
    publisher, published, loader, got = job.publisher(), masters(), RightColumns(), {}
    receiver, other = job.receiver(loader=loader), job.receiver(loader=got.update)
    publisher.publish(published, version=0)
    receiver.update()
    publisher.publish(published | {"b": published["b"] * 1e6}, version=1)
    with pytest.raises(RefitError, match=r"'b' holds .* overflows torch\.float16"):
        receiver.update()
    loader.check(published)
    other.update()
    assert torch.equal(got["b"], published["b"] * 1e6)


def scaled(factor):
    return lambda tensors: [tensor * factor for _, tensor in tensors]


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, tensors):
        return scaled(self.factor)(tensors)


def loaders():
    return [
        list,
        dict,
        lambda tensors: [tensor + 1 for _, tensor in tensors],
        lambda tensors: [tensor - 1 for _, tensor in tensors],
        *map(scaled, (1, 2)),
        *map(Scaler, (1, 2)),
        *(Scaler(factor).__call__ for factor in (1, 2)),
        *(functools.partial(lambda factor, tensors: list(tensors), factor) for factor in (1, 2)),
    ]


def test_engines_share_an_identity_only_if_their_loaders_are_alike(job):
    job.publisher().publish({"w": torch.ones(2)}, version=1)
    first, again = ([job.receiver(loader=loader).update().identity for loader in loaders()] for _ in range(2))
    assert first == again
    assert len(set(first)) == len(first)


def test_a_mapping_crosses_json_unchanged():
    cut = Source("w").narrow(0, 1, 4).transpose().shard(1, 0, 2)
    mapping = {"a": "b", "c": Source.cat([cut, Source.stack(["x", "y"], 1).select(1, 0)], 1)}
    decoded = decode_mapping(json.loads(json.dumps(encode_mapping(mapping))))
    for name, source in mapping.items():
        assert recipe_of(decoded[name]).text == recipe_of(source).text
        assert recipe_of(decoded[name]).chunks == recipe_of(source).chunks


@pytest.mark.parametrize("encoded", [[], {"a": 3}, {"a": ["apply", "b", 1, 2]}, {"a": ["narrow", "b", 0, "x", 1]}])
def test_a_malformed_mapping_is_refused(encoded):
    with pytest.raises(ConfigError):
        decode_mapping(encoded)


def test_a_hook_is_not_sent():
    with pytest.raises(ConfigError, match="hook of 'a'"):
        encode_mapping({"a": Source("b").apply(torch.neg)})

"""Blocks that are lent from an engine's own memory."""

import pytest
import torch

from blockmgr.cache.manager import internals_of
from blockmgr.cache.tiers.peer import handoff
from blockmgr.cache.tiers.peer.handoff import BlockSpan
from blockmgr.cache.tiers.peer.messages import BorrowBlocks
from blockmgr.transfer.backends.ucx import service_of
from tests.blockmgr.cache.splits import PAGE, Replica, values

TOKENS, TICKET, NAME = list(range(3, 3 + 4 * PAGE)), b"ticket", b"name"


def ends(replica):
    return [internals_of(cache).peers.handoff for cache in replica.ranks]


def lend(replica):
    for cache in replica.ranks:
        kv = cache.groups[0].layout
        for layer in kv.config.layers:
            kv.view(layer)[[9, 2, 5]] = values(TOKENS, layer, kv.config.heads)[1:]
    return [end.lend(TICKET, NAME, [BlockSpan(1, [9, 2, 5])]) for end in ends(replica)]


def test_each_rank_reads_its_own_part_of_what_was_lent_and_nothing_else(tmp_path):
    with Replica(tp=2, registry=tmp_path) as prefiller, Replica(stages=[2], registry=tmp_path) as decoder:
        loans, ranks, span = lend(prefiller), [end.id for end in ends(prefiller)], BlockSpan(2, [7, 0])
        for cache, end in zip(decoder.ranks, ends(decoder), strict=True):
            kv = cache.groups[0].layout
            assert not end.borrow(b"another", NAME, ranks, [span]).wait()
            assert not end.borrow(TICKET, b"another", ranks, [span]).wait()
            assert not end.borrow(TICKET, NAME, ranks[:1], [span]).wait()
            assert not any(end.borrow(TICKET, NAME, ranks, [BlockSpan(first, [7, 0])]).wait() for first in (-1, 0, 3))
            assert end.borrow(TICKET, NAME, ranks, [span]).wait()
            for layer in kv.config.layers:
                assert torch.equal(kv.view(layer)[[7, 0]], values(TOKENS, layer, kv.config.heads)[2:])
        assert not any(loan.done() for loan in loans)
        end.give_back(TICKET, ranks)
        for loan in loans:
            loan.wait_released(60)
        assert not end.borrow(TICKET, NAME, ranks, [span]).wait()


@pytest.mark.parametrize("fate", ["leaves", "stalls", "is revoked"])
def test_a_loan_that_is_recalled_lasts_as_long_as_its_reader(tmp_path, monkeypatch, fate):
    with Replica(registry=tmp_path) as prefiller, Replica() as decoder:
        monkeypatch.setattr(handoff, "LOAN_SECONDS", 600)
        (loan,), (end,) = lend(prefiller), ends(prefiller)
        monkeypatch.setattr(handoff, "LOAN_SECONDS", 0.2 if fate == "stalls" else 600)
        theirs, ours = (service_of(each.ranks[0]._context.engine.peers) for each in (prefiller, decoder))
        peer = ours.connect(theirs.metadata)
        assert peer.call(BorrowBlocks(TICKET, NAME, 0, 1, 3), end.id.name).wait().ids == [9, 2]
        end.recall(TICKET)
        assert fate == "stalls" or not loan.done()
        if fate == "leaves":
            ours.remove(peer)
        elif fate == "is revoked":
            end.recall(TICKET, revoke=True)
        loan.wait_released(60)

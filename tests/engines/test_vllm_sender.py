"""vLLM's own trainer factory, HTTP client and weight sources, against a live server."""

from functools import cached_property

import pytest
import torch
from vllm.distributed.weight_transfer import base
from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

from blockmgr import ConfigError
from blockmgr.integrations.vllm import BlockmgrTrainerInitInfo, sender
from tests.engines.client import ask
from tests.tiny_models import tiny_model, tokens

IS_OLD = not hasattr(base.WeightSource, "iter_local")


class OwnSource(base.ModuleSource):
    """Any subclass is read through vLLM's interface alone."""


def test_the_server_computes_what_the_trainer_does_after_each_send(launch, llama, tmp_path):
    server, prompt = launch(llama, "--weight-transfer-config", '{"backend": "blockmgr"}'), tokens(70, 0)
    server.wait_ready()
    for kind in (base.ModuleSource, OwnSource):
        model = tiny_model()
        engine = WeightTransferTrainerFactory.trainer_init(
            BlockmgrTrainerInitInfo(tmp_path / "job", rank=0),
            client=HTTPVLLMWeightSyncClient(server.url),
            source=kind(model),
        )
        for seed in (1, 2):
            model.load_state_dict(tiny_model(seed=seed).state_dict())
            engine.send_weights()
            answer = ask(server, prompt, 4)
            logits = model(torch.tensor([prompt + answer.tokens])).logits[0, 69:-1].log_softmax(-1)
            assert answer.logprobs == pytest.approx(logits[range(4), answer.tokens].tolist(), abs=2e-3)
        engine.shutdown()


@pytest.mark.skipif(IS_OLD, reason="sources have had local pieces since 0.33")
def test_a_source_of_local_pieces_is_placed_as_torch_chunks_it():
    whole = torch.arange(35.0).view(7, 5)
    pieces = [piece for rows in whole.chunk(2, 0) for piece in rows.chunk(2, 1)]

    class Pieces(base.WeightSource):
        @cached_property
        def metadata(self):
            mesh = {"owners": (1, 2, 3, 4), "mesh_shape": (2, 2), "placements": (base.Shard(0), base.Shard(1))}
            return [base.ParamMeta("w", whole.dtype, whole.shape, **mesh)]

        def iter_local(self):
            return [("w", pieces[rank - 1])] if rank else []

    rebuilt = torch.zeros_like(whole)
    for rank in range(5):
        tensor, (row, column), _ = sender._weights(Pieces(), rank)["w"]
        rebuilt[row : row + len(tensor), column : column + tensor.shape[1]] += tensor
    assert torch.equal(rebuilt, whole)


@pytest.mark.skipif(IS_OLD, reason="parameters have had owners since 0.33")
def test_a_scalar_is_published_by_its_owner_alone():
    class Stage(base.WeightSource):
        @cached_property
        def metadata(self):
            return [base.ParamMeta("scale", torch.float32, (), owners=(1,))]

        def iter_full(self):
            return [("scale", torch.tensor(0.5))] * rank

    for rank in range(2):
        assert [shard.tensor.item() for shard in sender._weights(Stage(), rank).values()] == [0.5] * rank


def test_an_adapter_that_the_server_would_never_load_is_refused(tmp_path):
    info = BlockmgrTrainerInitInfo(tmp_path, rank=0, publisher={"adapter": True})
    with pytest.raises(ConfigError, match="cannot load a LoRA"):
        WeightTransferTrainerFactory.trainer_init(info, client=None, source=base.ModuleSource(torch.nn.Linear(1, 1)))

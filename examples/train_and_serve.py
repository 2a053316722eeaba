"""Train a linear model data-parallel, and refit a live HTTP server with its weights as it goes.

    torchrun --standalone --nproc-per-node 2 examples/train_and_serve.py

Without options it makes up a noiseless regression. `--data` is a safetensors file of `x` [samples, inputs] and `y`
[samples, outputs], which the ranks split, or one for each rank if its name holds `{rank}`. `--weights` is one of
`weight` and `bias`. Each rank shares its batches among its lanes: devices that each hold a copy of the model.
"""

from __future__ import annotations

import argparse
import copy
import http.client
import json
import multiprocessing
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from blockmgr import BlockmgrError, ConfigError, Publisher, Receiver, RefitError, TransferTimeoutError, probe
from blockmgr.registry import exchange

MODEL = "regression"
SECONDS = 120
MAX_REQUEST_BYTES = 1 << 20

# Given this rank's mean over so many samples, the mean over the samples of all ranks.
Reduce = Callable[[Tensor, int], Tensor]


def all_reduce(mean: Tensor, samples: int) -> Tensor:
    total = torch.cat([mean * samples, torch.tensor([float(samples)])])
    if dist.is_initialized():
        dist.all_reduce(total)
    return total[:-1] / total[-1]


def from_every_rank(value: Any) -> list[Any]:
    if not dist.is_initialized():
        return [value]
    return [json.loads(blob) for blob in exchange(json.dumps(value).encode(), timeout=SECONDS)]


def parse_lanes(text: str) -> list[str]:
    """`all` is the CPU and every GPU. Otherwise a list of devices, such as `cpu,cpu,cuda:0`."""
    machine = probe(trials=False)
    if text == "all":
        return ["cpu", *(gpu.name for gpu in machine.devices if gpu.name.startswith("cuda:") and gpu.runnable)]
    lanes = [lane.strip() for lane in text.split(",")]
    for lane in lanes:
        why = machine.why_not(lane) if lane == "cpu" or lane.startswith("cuda:") else "name cpu or cuda:N, or use all"
        if why:
            raise ConfigError(f"lane {lane!r} cannot run: {why}")
    return lanes


def path_of(url: str) -> Path:
    if not url.startswith("file:///"):
        raise ConfigError(f"{url!r} is not a file:///absolute/path")
    return Path(unquote(url.removeprefix("file://")))


def read_tensors(url: str, *names: str) -> list[Tensor]:
    try:
        tensors = load_file(path_of(url))
        return [tensors[name].float() for name in names]
    except (OSError, SafetensorError, KeyError) as error:
        raise ConfigError(f"{url} is not a safetensors file of {' and '.join(names)}: {error!r}") from None


def read_data(url: str | None, rank: int, ranks: int) -> tuple[Tensor, Tensor]:
    if url is None:
        random = torch.Generator().manual_seed(0)
        x = torch.randn(256 * ranks, 8, generator=random)
        y = x @ torch.randn(8, 1, generator=random) + 0.5
    else:
        own = url.replace("{rank}", str(rank))
        x, y = read_tensors(own, "x", "y")
        if x.dim() != 2 or y.dim() not in (1, 2) or len(x) != len(y):
            raise ConfigError(f"x is {tuple(x.shape)} and y is {tuple(y.shape)}; each needs one row for each sample")
        y = y if y.dim() == 2 else y[:, None]
        if own != url:
            return x, y
    return x.tensor_split(ranks)[rank], y.tensor_split(ranks)[rank]


def read_model(url: str | None, inputs: int, outputs: int) -> nn.Linear:
    model = nn.Linear(inputs, outputs)
    start = [torch.zeros(outputs, inputs), torch.zeros(outputs)] if url is None else read_tensors(url, "weight", "bias")
    if [each.shape for each in start] != [model.weight.shape, model.bias.shape]:
        raise ConfigError(f"the data needs a weight of shape {(outputs, inputs)} and a bias of shape {(outputs,)}")
    model.load_state_dict(dict(zip(("weight", "bias"), start, strict=True)))
    return model


def train(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    *,
    lanes: list[str],
    epochs: int,
    batch: int,
    rate: float,
    reduce: Reduce = all_reduce,
) -> Iterator[float]:
    """Yield the loss after each step. A rank with a step too many would wait in `reduce` for ever, so count first."""
    counts = from_every_rank(-(-len(x) // batch))
    if len(set(counts)) > 1 or not counts[0]:
        raise RefitError(f"uneven shards: the ranks have {counts} steps an epoch; give each the same number, 1 or more")
    replicas = [copy.deepcopy(model).to(lane) for lane in lanes]

    def summed_gradient(replica: nn.Module, lane: str, inputs: Tensor, targets: Tensor) -> Tensor:
        replica.load_state_dict(model.state_dict())
        loss = (replica(inputs.to(lane)) - targets.to(lane)).square().mean(dim=1).sum()
        gradients = torch.autograd.grad(loss, list(replica.parameters()))
        return torch.cat([*(each.flatten() for each in gradients), loss.detach()[None]]).cpu()

    with ThreadPoolExecutor(len(lanes)) as pool:
        for _ in range(epochs):
            for inputs, targets in zip(x.split(batch), y.split(batch), strict=True):
                shares = inputs.tensor_split(len(lanes)), targets.tensor_split(len(lanes))
                total = torch.stack(list(pool.map(summed_gradient, replicas, lanes, *shares))).sum(dim=0)
                *gradients, loss = reduce(total / len(inputs), len(inputs)).split(
                    [*map(Tensor.numel, model.parameters()), 1]
                )
                with torch.no_grad():
                    for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                        parameter.sub_(rate * gradient.view_as(parameter))
                yield loss.item()


def serve(registry: str, inputs: int, outputs: int, weights: str | None, parent: Connection) -> None:
    """GET gives the weights and POST a prediction, each with its version. It runs until `parent` closes."""
    model, stepping = read_model(None, inputs, outputs), threading.Lock()
    receiver = Receiver(registry, model=MODEL, tensors=model)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.answer(lambda: {name: tensor.tolist() for name, tensor in model.state_dict().items()})

        def do_POST(self) -> None:
            try:
                size = min(max(int(self.headers["Content-Length"]), 0), MAX_REQUEST_BYTES)
                x = torch.tensor(json.loads(self.rfile.read(size))["x"], dtype=torch.float32)
                self.answer(lambda: {"y": model(x).tolist()})
            except (ValueError, TypeError, KeyError, RuntimeError):
                self.send_error(400, f'send JSON like {{"x": [[{inputs} numbers], ...]}}')

        def answer(self, compute: Callable[[], dict[str, Any]]) -> None:
            with stepping, torch.no_grad():
                body = json.dumps({"version": receiver.version, **compute()}).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            pass

    with receiver, ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if weights is not None:
            receiver.load(weights, version=0)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        parent.send_bytes(str(server.server_port).encode())
        while not parent.poll():
            if receiver.poll(timeout=0.1) is not None:
                receiver.prepare()  # Requests are answered meanwhile.
                with stepping:
                    update = receiver.commit()
                parent.send_bytes(str(update.version).encode())
        server.shutdown()


class Server:
    """The trainer's view of the server's process."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self.port, self._version = self._next(), 0

    def ask(self, request: dict[str, Any] | None = None) -> Any:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=SECONDS)
        try:
            connection.request("POST" if request else "GET", "/", json.dumps(request) if request else None)
            return json.load(connection.getresponse())
        finally:
            connection.close()

    def wait_for(self, version: int) -> None:
        while self._version != version:
            self._version = self._next()

    def _next(self) -> int:
        try:
            if self._pipe.poll(SECONDS):
                return int(self._pipe.recv_bytes())
        except EOFError:
            raise RefitError("the server has stopped; its error is above") from None
        raise TransferTimeoutError(f"the server said nothing for {SECONDS} s")


@contextmanager
def live_server(registry: str, model: nn.Linear, weights: str | None) -> Iterator[Server]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(registry, model.in_features, model.out_features, weights, theirs))
    process.start()
    theirs.close()
    try:
        yield Server(ours)
    finally:
        ours.close()
        process.join(10)
        process.kill()


def run(options: argparse.Namespace) -> None:
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    lanes, out = parse_lanes(options.lanes), options.out and path_of(options.out)
    x, y = read_data(options.data, rank, ranks)
    model = read_model(options.weights, x.shape[1], y.shape[1])
    steps = train(model, x, y, lanes=lanes, epochs=options.epochs, batch=options.batch, rate=options.rate)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory())).as_uri()
        registry = options.registry or from_every_rank(scratch)[0]
        publisher = stack.enter_context(Publisher(registry, model=MODEL, timeout=SECONDS))
        server = stack.enter_context(live_server(registry, model, options.weights)) if rank == 0 else None
        if server:
            print(f"serving on http://127.0.0.1:{server.port}; training on {ranks} × {lanes}", flush=True)
        last = options.epochs * -(-len(x) // options.batch)
        for step, loss in enumerate(steps, 1):
            if step % options.refit_every == 0 or step == last:
                publisher.publish(model.state_dict(), version=step)
                if server:
                    server.wait_for(step)
                    answer = server.ask({"x": x[:1].tolist()})
                    predicted = f"version {answer['version']} predicts {answer['y'][0][0]:.4f} for {y[0, 0]:.4f}"
                    print(f"step {step}: loss {loss:.3g}; the server's {predicted}", flush=True)
        publisher.wait_for_readers(at_least=1)  # The server reads from every rank, so none may close before it has.
        if server:
            served = server.ask()
            if not all(torch.equal(torch.tensor(served[name]), tensor) for name, tensor in model.state_dict().items()):
                raise RefitError("the server's weights differ from the trainer's")
            print(f"the server holds exactly the trainer's weights, version {served['version']}", flush=True)
            if out:
                save_file(model.state_dict(), out)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", metavar="file://...")
    parser.add_argument("--weights", metavar="file://...", help="to start from; zeros by default")
    parser.add_argument("--out", metavar="file://...", help="where to save the trained weights")
    parser.add_argument("--registry", metavar="URL", help="a temporary directory by default; needed across machines")
    parser.add_argument("--lanes", default="cpu", help="devices of each rank, such as cpu,cuda:0, or all")
    parser.add_argument("--epochs", type=positive, default=10)
    parser.add_argument("--batch", type=positive, default=32, help="samples for each rank and step")
    parser.add_argument("--rate", type=float, default=0.1)
    parser.add_argument("--refit-every", type=positive, default=10, metavar="STEPS")
    options = parser.parse_args()
    if "RANK" in os.environ:
        dist.init_process_group("gloo", timeout=timedelta(seconds=SECONDS))
    try:
        run(options)
    except BlockmgrError as error:
        sys.exit(f"train_and_serve: {error}")
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


if __name__ == "__main__":
    main()

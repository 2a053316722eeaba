"""`blockmgr control`: delete blocks from running servers."""

from __future__ import annotations

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from blockmgr.errors import BlockmgrError, PeerError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", help="what the servers have as their option control")
    order = parser.add_mutually_exclusive_group(required=True)
    order.add_argument("--forget", metavar="SALT", help="delete one tenant's blocks from every tier")
    order.add_argument("--clear", action="store_true", help="delete all blocks, those in the shared store too")
    order.add_argument("--unkeep", action="store_true", help="let kept blocks be evicted again")
    parser.epilog = "The exit status is 1 unless every rank has done it."


def run(args: argparse.Namespace) -> int:
    from blockmgr.cache.keys import forgettable
    from blockmgr.cache.scheduler.client import CacheClient
    from blockmgr.integrations.control import live_sockets
    from blockmgr.paths import local_path

    def order(socket: Path) -> BlockmgrError | None:
        try:
            with CacheClient(socket, timeout=10, connect_timeout=0) as client:
                if args.forget is not None:
                    client.forget(salt=args.forget)
                else:
                    (client.clear if args.clear else client.unkeep)()
        except BlockmgrError as error:
            return error
        return None

    if args.forget is not None:
        forgettable(args.forget)
    if not (sockets := live_sockets(local_path(args.directory, "directory"))):
        raise PeerError(f"no server listens in {args.directory!r}; start them with it as the option control")
    with ThreadPoolExecutor(len(sockets)) as callers:
        errors = list(filter(None, callers.map(order, sockets)))
    if errors:
        raise PeerError(f"{len(errors)} of {len(sockets)} ranks have not done it: {errors[0]}")
    print(f"done on {len(sockets)} {'ranks' if sockets[1:] else 'rank'}")
    return 0

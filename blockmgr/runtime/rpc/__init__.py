"""The one RPC: typed messages over TCP and Unix sockets, for schedulers, peers and trainers alike."""

from blockmgr.runtime.rpc.blocking import BlockingConnection, PendingReply
from blockmgr.runtime.rpc.connection import Connection
from blockmgr.runtime.rpc.framing import FOREIGN
from blockmgr.runtime.rpc.loop import EventLoop
from blockmgr.runtime.rpc.messages import MAX_MESSAGE_BYTES, Call, Max, Message, decode, encode
from blockmgr.runtime.rpc.server import RpcServer

__all__ = [
    "FOREIGN",
    "MAX_MESSAGE_BYTES",
    "BlockingConnection",
    "Call",
    "Connection",
    "EventLoop",
    "Max",
    "Message",
    "PendingReply",
    "RpcServer",
    "decode",
    "encode",
]

"""Handles, timers, worker pools, fork, signals, exit and RPC. It imports neither torch nor NIXL."""

"""Replay a trace of requests against an eviction policy."""

"""Lookups from a scheduler that runs in a process of its own."""

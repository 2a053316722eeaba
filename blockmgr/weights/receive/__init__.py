"""The engine's end: plan, fetch and install a version."""

"""One module for each suite, found by name. Each has `run(bench: Bench) -> None`."""

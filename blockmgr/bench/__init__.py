"""`blockmgr bench`: blockmgr beside its baselines and the hardware's limit, in one run. Nothing here is public API."""

"""`blockmgr bench`: blockmgr beside its peers and the hardware's limit, in one run. Nothing here is public API."""

"""The `blockmgr` command."""

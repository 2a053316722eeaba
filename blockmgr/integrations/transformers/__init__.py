"""A persistent prefix cache for `generate`. Run with transformers 5.27."""

from blockmgr.integrations.transformers.generate import PrefixCache

__all__ = ["PrefixCache"]

"""The tiered prefix cache."""

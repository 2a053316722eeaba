"""The tiered prefix cache that a serving engine embeds."""

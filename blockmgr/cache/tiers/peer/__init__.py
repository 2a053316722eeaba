"""The tier of blocks that other managers hold."""

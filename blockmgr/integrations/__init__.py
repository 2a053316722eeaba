"""The cache inside other people's engines. Each engine is imported only by its own subpackage or module."""

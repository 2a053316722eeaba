"""Moving bytes: the engine, its routes, plans and backends, and the digest. `blockmgr` exports what is public."""

"""What moves a copy's bytes. `base.py` is the interface, and `registry.py` lists the backends."""

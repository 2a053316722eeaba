"""The end that answers: leases on this engine's memory, and the work on each piece that a peer asks for."""

"""What both ends move bytes with: the network, the NIXL agent and the staging windows."""

"""Move KV-cache blocks and model weights between GPU, host, disk and peers, with every byte verified."""

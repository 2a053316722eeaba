"""The trainer's end: stage a rank's shards and serve them."""

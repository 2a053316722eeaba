"""The end that asks: connections to peers, and the reads and pushes that go over them."""

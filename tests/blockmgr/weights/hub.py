"""A model in the cache of the Hugging Face hub."""

import hashlib


def download(cache, weights=b"weights", **more):
    """As the hub's client lays it out: weights under their SHA-256, and other files under their hash in git."""
    root = cache / "models--org--name"
    for part in ("blobs", "refs", "snapshots/abc"):
        (root / part).mkdir(parents=True)
    (root / "refs/main").write_text("abc")
    for name, content in ({"config.json": b"{}", "model.safetensors": weights} | more).items():
        git = hashlib.sha1(b"blob %d\0%s" % (len(content), content))
        blob = root / "blobs" / (hashlib.sha256(content) if name.endswith(".safetensors") else git).hexdigest()
        blob.write_bytes(content)
        (root / "snapshots/abc" / name).parent.mkdir(exist_ok=True)
        (root / "snapshots/abc" / name).symlink_to(blob)
    return root / "snapshots/abc"

"""What `blockmgr inspect` and `blockmgr verify` print for a shared store."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from blockmgr.cli.terminal import console, table
from blockmgr.sizes import format_size

if TYPE_CHECKING:
    from blockmgr.cache.tiers.shared.client import StoreClient
    from blockmgr.cache.tiers.shared.survey import Share


def store_rows(store: StoreClient, *, verify: bool = False, repair: bool = False) -> list[dict[str, Any]]:
    from blockmgr.cache.tiers.shared.survey import survey_store

    return [_describe(store.url, share, verify) for share in survey_store(store, verify=verify, repair=repair)]


def show_store(store: StoreClient, rows: list[dict[str, Any]], *, verify: bool = False, repair: bool = False) -> None:
    problems = [problem for row in rows for problem in row["problems"]]
    shown = table(store.url, "model", "weights", "layers", "heads", "blocks", "packed", "objects", "size", "tenants")
    for row in rows:
        shown.add_row(
            *(repr(row[name] or "?")[1:-1] for name in ("model", "weights")),
            *(f"{row[name][0]}-{row[name][1] - 1}" for name in ("layers", "heads")),
            *(f"{row[name]:,}" for name in ("blocks", "packed_blocks", "objects")),
            format_size(row["file_bytes"]),
            str(row["tenants"]),
        )
    console().print(shown)
    for problem in problems:
        print(problem)
    if not verify:
        print(f"The store holds {format_size(sum(row['file_bytes'] for row in rows))}.")
    elif not rows:
        print("The store holds no blocks. If it should, check its address.")
    elif not problems:
        print(f"All {sum(row['blocks'] for row in rows):,} blocks are sound.")
    elif repair:
        print(f"Deleted {len(problems):,} damaged objects.")
    else:
        print("Damage was found. No damaged block is ever served; --repair deletes those objects now.")


def _describe(url: str, share: Share, verify: bool) -> dict[str, Any]:
    header, (layers, heads) = share.header, share.region
    return {
        "store": url,
        "model": header and _unescaped(header.model),
        "weights": header and _weight_version(header.weights),
        "layers": [layers.start, layers.stop],
        "heads": [heads.start, heads.stop],
        "blocks": share.blocks,
        "packed_blocks": share.packed_blocks,
        "expired_blocks": share.expired_blocks,
        "objects": share.objects,
        "file_bytes": share.nbytes,
        "tenants": len(share.tenants),
        "problems": [f"{path} is damaged" for path in share.damaged],
    } | ({"corrupt": share.corrupt} if verify else {})


def _weight_version(words: str) -> str:
    """The keys hold a version that was text as a quoted literal. A header may have cut its end off."""
    name = _unescaped(words)
    return _unescaped(name[1:].removesuffix(name[0])) if name.startswith(("'", '"')) else name


def _unescaped(words: str) -> str:
    return words.encode("ascii", "backslashreplace").decode("unicode_escape", "ignore")

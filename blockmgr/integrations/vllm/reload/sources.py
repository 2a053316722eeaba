"""The checkpoint that vLLM's loader is shown: each of its tensors as slices of published ones."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from blockmgr.errors import RefitError
from blockmgr.weights.catalog import Catalog
from blockmgr.weights.receive.conversions import checkpoint_sources
from blockmgr.weights.receive.mapping import Source, View, recipe_of


def checkpoint_views(
    catalog: Catalog, skipped: Collection[str], mapping: Mapping[str, Source], config: Mapping[str, Any]
) -> dict[str, View]:
    """First the user's mapping, which leaves alone what it does not name. Then transformers' own conversions."""
    published = {name: View.of(catalog, name) for name in catalog.names if name not in skipped}
    sources = _expanded(mapping, published)
    used = {name for source in sources.values() for name in recipe_of(source).names}
    if twice := sources.keys() & published.keys() - used:
        raise RefitError(f"{min(twice)} was published, and the mapping makes it too; name the published one in skip")
    views = {name: view for name, view in published.items() if name not in used} | _made(sources, published)
    return _made(checkpoint_sources(config, {name: view.shape for name, view in views.items()}), views)


def _expanded(mapping: Mapping[str, Source], published: Collection[str]) -> dict[str, Source]:
    """With each pair such as "model.*": "policy.*" spelt out. Of two that take one tensor, the first does."""
    sources = {name: source for name, source in mapping.items() if "*" not in name}
    taken = {name for source in sources.values() for name in recipe_of(source).names}
    for name in (name for name in mapping if "*" in name):
        pattern = recipe_of(mapping[name]).calls
        if not isinstance(pattern, str) or (name.count("*"), pattern.count("*")) != (1, 1):
            raise RefitError(f'the mapping of {name} needs one * on each side, as in "model.*": "policy.model.*"')
        head, tail = pattern.split("*")
        matches = [each for each in published if each.startswith(head) and each[len(head) :].endswith(tail)]
        if not matches:
            raise RefitError(f"the mapping takes {pattern}, and no published name is like that")
        for each in matches:
            if each not in taken:
                sources.setdefault(name.replace("*", each.removeprefix(head).removesuffix(tail)), Source(each))
        taken.update(matches)
    return sources


def _made(sources: Mapping[str, Source | str], views: Mapping[str, View]) -> dict[str, View]:
    made = {}
    for name, source in sources.items():
        recipe = recipe_of(source)
        if absent := [each for each in recipe.names if each not in views]:
            raise RefitError(f"nobody published {absent[0]}, which the mapping makes {name} from")
        try:
            made[name] = recipe.view(views)
        except RefitError as error:
            raise RefitError(f"the mapping of {name} does not fit what was published: {error}") from None
    return made

"""The Grafana dashboard, against what Prometheus would scrape from a manager that has just started."""

import json
import re
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from tests.blockmgr.cache.rig import make_cache, make_kv

DASHBOARD = json.loads((Path(__file__).parents[3] / "docs" / "grafana.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]


def scraped(tmp_path):
    """Each series' family and labels, with the one that Prometheus adds."""
    with make_cache(make_kv(), host=4, disk=4, path=tmp_path) as cache:
        (registry := CollectorRegistry()).register(cache.collector())
        families = text_string_to_metric_families(generate_latest(registry).decode())
    return {each.name: (family, {*each.labels, "instance"}) for family in families for each in family.samples}


def check(target, series):
    """Returns the families that it shows."""
    expr = target["expr"]
    selectors = re.findall(r"(rate\()?([\w:]+)\{(.*?)\}", expr)
    grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", expr))))
    assert selectors and set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])) == grouped - {"le"}
    for rate, name, matchers in selectors:
        assert name in series
        family, labels = series[name]
        assert labels >= grouped | set(re.findall(r"(\w+)=", matchers))
        assert not rate or family.type != "gauge"
        assert ("le" in grouped) == ("le" in labels)
    return {series[name][0].name for _, name, _ in selectors}


def test_every_query_has_its_series_from_the_start_and_every_metric_is_shown(tmp_path):
    series = scraped(tmp_path)
    assert set().union(*(check(target, series) for target in TARGETS)) == {each.name for each, _ in series.values()}
    variables = {variable["name"]: variable["query"] for variable in DASHBOARD["templating"]["list"]}
    assert set(re.findall(r"\$\{?(\w+)", json.dumps(DASHBOARD["panels"]))) == {*variables, "__rate_interval"}
    for name, label in re.findall(r"label_values\((\w+), (\w+)\)", " ".join(variables.values())):
        assert label in series[name][1]
    for wrong in ("blockmgr_hits{}", 'blockmgr_queued_bytes{tier="host"}', "rate(blockmgr_queued_bytes{}[1m])"):
        with pytest.raises(AssertionError):
            check({"expr": wrong, "legendFormat": ""}, series)

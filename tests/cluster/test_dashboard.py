"""The Grafana dashboard asks only for series and labels that /metrics has, and leaves none of ours out."""

import json
import re
from collections import defaultdict

import promql_parser
from prometheus_client.parser import text_string_to_metric_families

from tests.serving.expect import http


def test_every_query_fits_the_metrics(drive_crew, pytestconfig):
    with drive_crew(settings={"metrics_port": 0}) as (client, crew):
        client.generate("a", max_tokens=2)
        client.model_info()
        families = list(text_string_to_metric_families(http(f"{crew.driver.metrics_url}/metrics")[1]))
    labels, family_of = defaultdict(lambda: {"instance"}), {}  # Prometheus adds that one.
    for family in families:
        for sample in family.samples:
            labels[sample.name] |= sample.labels.keys()
            family_of[sample.name] = family

    shown = set()
    for panel in json.loads((pytestconfig.rootpath / "cluster/grafana.json").read_text())["panels"]:
        for target in panel["targets"]:
            nodes = []
            promql_parser.walk(promql_parser.parse(target["expr"].replace("$__rate_interval", "1m")), nodes.append)
            used = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
            for node in nodes:
                if isinstance(node, promql_parser.AggregateExpr) and node.modifier:
                    used |= set(node.modifier.labels)
            rated = {node.vector_selector.name for node in nodes if isinstance(node, promql_parser.MatrixSelector)}
            for node in nodes:
                if isinstance(node, promql_parser.VectorSelector):
                    assert used | {each.name for each in node.matchers.matchers} <= labels[node.name], target
                    assert (node.name in rated) == (family_of[node.name].type != "gauge"), target
                    shown.add(family_of[node.name].name)
    ours = {family.name for family in families if re.fullmatch("oarlock_.*(?<!_created)", family.name)}
    assert ours <= shown

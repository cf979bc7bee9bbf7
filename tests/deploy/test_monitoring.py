"""The dashboard and the alert rules, against the metrics that a real pool exports."""

import json
import os
import re
import subprocess

import grpc
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from moeserve.bench.chaos_faults import free_port
from tests import synthetic
from tests.deploy.chart import BIN, ROOT, run
from tests.deploy.head import http
from tests.manual import blocks
from tests.pools import pool
from tests.services import check_answers, wait_for

ALERTS = ROOT / "deploy/alerts.yaml"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}
DASHBOARD = json.loads((ROOT / "deploy/dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]


@pytest.fixture
def served(tmp_path):
    model = synthetic.write(tmp_path / "model")
    with pool(model.folder, metrics_port=0, router={"metrics_port": 0}) as running:
        check_answers(running.address, model, route="router")
        parts = [running.service, *running.shards.values()]
        yield running, model, [f"127.0.0.1:{part.metrics_port}" for part in parts]


def names_in(text):
    return set(re.findall(r"\b(?:moeserve|process)_\w+", text))


def exported(targets):
    texts = (http(f"http://{target}/metrics").text for target in targets)
    return [family for text in texts for family in text_string_to_metric_families(text)]


def test_the_dashboard_and_the_alerts_use_only_names_that_are_exported(served):
    names = {sample.name for family in exported(served[2]) for sample in family.samples}
    assert names_in(json.dumps([DASHBOARD, RULES])) - names == set()


def test_they_select_only_label_values_that_can_occur(served):
    known = {
        pair
        for family in exported(served[2])
        for sample in family.samples
        for pair in sample.labels.items()
    }
    known |= {("code", code.name) for code in grpc.StatusCode}
    known |= {("use", "device_used"), ("use", "device_total")}  # only on a GPU
    text = " ".join([*QUERIES, *(rule["expr"] for rule in RULES.values())])
    selectors = re.findall(r'(\w+)=~?"([\w|]+)"', text)
    used = {(label, value) for label, values in selectors for value in values.split("|")}
    assert used and used - known == set()


@pytest.mark.slow
def test_the_grpcurl_examples_run(served):
    script = blocks("docs/monitoring.md", "sh")[0].replace("127.0.0.1:50051", served[0].address)
    printed = run("bash", "-ec", script, env={"PATH": f"{BIN}:{os.environ['PATH']}"})
    for expected in ('"SERVING"', '"fingerprint": "', "message ForwardRequest {"):
        assert expected in printed


def test_the_docs_list_every_metric_and_alert(served):
    page = (ROOT / "docs/monitoring.md").read_text()
    names = {
        family.name + "_total" * (family.type == "counter")
        for family in exported(served[2])
        if family.name.startswith("moeserve") and not family.name.endswith("_created")
    }
    assert {name for name in names_in(page) if name.startswith("moeserve")} == names
    assert set(re.findall(r"\bMoeserve\w+", page)) == RULES.keys()


@pytest.mark.slow
def test_prometheus_fills_every_panel_and_alerts_when_a_shard_is_lost(served, tmp_path):
    running, model, targets = served
    config = {
        "global": {"scrape_interval": "250ms", "evaluation_interval": "250ms"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [{"job_name": "pool", "static_configs": [{"targets": targets}]}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"

    def ask(path, **parameters):
        reply = http(f"http://{address}/api/v1/{path}", params=parameters).json()
        assert reply["status"] == "success", reply
        return reply["data"]

    def shows_a_number(query):
        for variable, value in {
            "$namespace": ".*",
            "$job": "pool",
            "$__rate_interval": "5m",
        }.items():
            query = query.replace(variable, value)
        return any(series["value"][1] != "NaN" for series in ask("query", query=query)["result"])

    def alerts():
        return {alert["labels"]["alertname"]: alert for alert in ask("alerts")["alerts"]}

    command = [BIN / "prometheus", f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=tmp_path) as prometheus:
        try:
            wait_for(lambda: http(f"http://{address}/-/ready"))
            wait_for(lambda: len(ask("query", query="up == 1")["result"]) == len(targets))
            check_answers(running.address, model, route="router")
            for query in QUERIES:
                wait_for(lambda query=query: shows_a_number(query), 30)
            (group,) = ask("rules")["groups"]
            assert {rule["name"]: rule["health"] for rule in group["rules"]} == dict.fromkeys(
                RULES, "ok"
            )
            assert alerts() == {}

            running.shards[1].stop(0)
            del running.endpoints[1]
            running.publish()
            wait_for(lambda: alerts().keys() == {"MoeserveExpertsUncovered", "MoeserveShardDown"})
            summary = alerts()["MoeserveExpertsUncovered"]["annotations"]["summary"]
            assert summary == "pool: no shard serves 8 experts"

            running.service.stop(0)
            wait_for(lambda: alerts().keys() == {"MoeserveNoRouter"})
        finally:
            prometheus.kill()

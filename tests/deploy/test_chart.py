"""What the chart renders. tests/deploy/test_install.py gives it to an API server."""

import copy
import json
import tomllib
from base64 import b64decode
from collections import defaultdict

import pytest
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.serve.schema import ServeDeploySchema

from moeserve.checkpoint.source import Checkpoint
from moeserve.spec.capacity import Device, fit
from moeserve.spec.placement import Placement, split_rows
from moeserve.spec.scheme import ScaleRule
from moeserve.spec.settings import PORT_RANGE, QUANTS, Settings
from tests.deploy.chart import CHART, EXAMPLES, ROOT, Refused, Release

pytestmark = pytest.mark.slow

GIB = 1 << 30
RAY_PORTS = (6379, 8265, 10001)
FRONTEND = {"moeserve/frontend": "true"}
OPERATOR = {"app.kubernetes.io/component": "kuberay-operator"}
PROMETHEUS = {"app.kubernetes.io/name": "prometheus"}
# An existing certificate saves generating two RSA keys for each rendering.
QUICK = {"tls": {"existingSecret": "certificate"}}
EVERYTHING = {name: {"enabled": True} for name in ("vllm", "serviceMonitor", "serveProxy")}


@pytest.fixture(scope="module")
def default():
    return Release()


def selects(selector, labels):
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(term["key"]) in term["values"] for term in selector.get("matchExpressions", [])
    )


def admits(release, source, component, port):
    """Whether a pod of the same namespace, with the labels `source`, may connect."""
    target = release.pods[component]["metadata"]["labels"]
    policies = [policy["spec"] for policy in release.all("NetworkPolicy")]
    policies = [policy for policy in policies if selects(policy["podSelector"], target)]
    return not policies or any(
        (not rule["from"] or any(selects(peer["podSelector"], source) for peer in rule["from"]))
        and (
            "ports" not in rule
            or any(p["port"] <= port <= p.get("endPort", p["port"]) for p in rule["ports"])
        )
        for policy in policies
        for rule in policy["ingress"]
    )


def selected(release, selector):
    return {
        component
        for component, pod in release.pods.items()
        if selects({"matchLabels": selector}, pod["metadata"]["labels"])
    }


def as_kuberay_compares(release):
    """KubeRay starts a new cluster when this changes, and otherwise leaves the cluster alone."""
    cluster = copy.deepcopy(release.cluster)
    for group in cluster["workerGroupSpecs"]:
        del group["replicas"], group["minReplicas"], group["maxReplicas"]
    return cluster


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_is_valid_for_serve_and_only_the_trial_runs_on_cpus(example):
    release = Release(example, **QUICK)
    ServeDeploySchema.model_validate(release.serve)
    settings = Settings.parse(release.settings)
    gpus = release.container("shard")["resources"]["limits"].get("nvidia.com/gpu")
    assert (settings.device, gpus) == (("cpu", None) if "trial" in example.stem else ("cuda", 1))
    assert release.groups["shard"]["replicas"] == settings.shards


@pytest.mark.parametrize(
    ("example", "config", "changes", "gigabytes"),
    [
        ("qwen3-30b", "Qwen3-30B-A3B-FP8", {}, 48),
        (
            "qwen3-235b",
            "Qwen3-30B-A3B-FP8",
            {"hidden_size": 4096, "moe_intermediate_size": 1536, "num_hidden_layers": 94},
            80,
        ),
        ("deepseek-v3", "DeepSeek-V3", {}, 141),
        ("minimax-m3", "MiniMax-M3-MXFP8", {}, 80),
    ],
)
def test_an_example_fits_its_gpus_with_copies_on_different_nodes(
    example, config, changes, gigabytes, test_data, tmp_path
):
    values = json.loads((test_data / f"configs/{config}.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(values | changes))
    spec = Checkpoint.open(tmp_path).spec
    release = Release(CHART / f"examples/{example}.yaml", **QUICK)
    settings = Settings.parse(release.settings)
    per_node = release.pods["shard"]["spec"]["topologySpreadConstraints"][0]["maxSkew"]
    devices = {
        n: Device(f"pod-{n}", f"pod-{n}", f"node-{n // per_node}", "cuda:0", gigabytes * 10**9)
        for n in range(settings.shards)
    }
    empty = Placement(split_rows(spec.intermediate, settings.tp), ())
    _, placement = fit(spec, settings, empty, [], devices)

    machines = defaultdict(set)
    for plan in placement.shards:
        for layer, experts in plan.experts.items():
            for expert in experts:
                machines[layer, expert].add(devices[plan.shard].machine)
    assert len(machines) == len(spec.layers) * spec.experts
    assert {len(found) for found in machines.values()} == {settings.copies}


def test_the_chart_and_the_image_name_the_same_versions_and_formats_as_the_package(default):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert default.container("head")["image"] == f"moeserve:{version}"
    dockerfile = (ROOT / "deploy/Dockerfile").read_text()
    assert f"ARG RAY_VERSION={default.cluster['rayVersion']}\n" in dockerfile
    schema = (CHART / "values.schema.json").read_text()
    assert [quant for quant in QUANTS if f'"{quant}"' not in schema] == []
    settings = json.loads(schema)["properties"]["settings"]
    assert settings["propertyNames"]["enum"] == list(vars(Settings("m")))
    assert settings["properties"]["mx_scale_rule"]["enum"] == list(ScaleRule)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model": ""}, "model is missing"),
        ({"model": "./model"}, "cannot open model=./model"),
        ({"model": "https://huggingface.co/org/model"}, "give a Hugging Face name"),
        ({"shard_count": 2}, "shard_count"),
        ({"shards": 0}, "shards"),
        ({"device": "auto"}, "device"),
        ({"shards": 3, "tp": 2}, "tp=2 does not divide shards=3"),
        ({"shards": 2, "tp": 2, "copies": 2}, "needs at least 4 shards"),
        ({"shards": 4, "copies": 2, "shard": {"maxPerNode": 3}}, "use at most 2"),
        ({"settings": {"port": 1}}, "settings.port is set by the chart"),
        ({"settings": {"rebalance-every": 60}}, "rebalance-every"),
        ({"settings": {"rebalance_every": "10m"}}, "rebalance_every"),
        ({"settings": {"mx_scale_rule": "up"}}, "mx_scale_rule"),
        ({"shard": {"resources": {"limits": {"memory": "8Gi"}}}}, "memory=16Gi is above its limit"),
        ({"router": {"resources": {"limits": {"cpu": "1500m"}}}}, "cpu=2 is above its limit"),
        ({"faultTolerance": {"redis": {"address": "redis:6379"}}}, "redis-password"),
        ({"head": {"objectStore": "10Mi"}}, "below Ray's minimum"),
        ({"head": {"objectStore": "10GB"}}, "objectStore"),
        ({"name": "1st"}, "release name"),
    ],
)
def test_values_that_cannot_work_are_refused_by_name(values, message):
    with pytest.raises(Refused, match=message):
        Release(**QUICK, **values)


def test_numbers_may_be_text_and_requests_may_reach_their_limits():
    resources = {"limits": {"cpu": "4000m", "memory": 16 * GIB}}
    settings = {"spare": "0.1", "linger": "inf"}
    release = Release(settings=settings, shard={"resources": resources}, **QUICK)
    assert Settings.parse(release.settings).spare == 0.1


@pytest.mark.parametrize("model", ['a: b # "c" {d} \\e', "$(HF_TOKEN)", "1e3", "no", "é\nx"])
def test_a_models_name_stays_text(model):
    release = Release(model=model, vllm={"enabled": True}, **QUICK)
    assert release.settings["model"] == model
    assert release.container("vllm")["args"][0] == model.replace("$", "$$")


@pytest.mark.parametrize("role", ["head", "router", "shard"])
def test_shared_memory_holds_the_object_store_or_the_values_are_refused(role):
    def release(store):
        resources = {"requests": {"memory": "8Gi"}, "limits": {"memory": "12Gi"}}
        return Release(**{role: {"objectStore": store, "resources": resources}}, **QUICK)

    fitting = release("10Gi")
    assert fitting.groups[role]["rayStartParams"]["object-store-memory"] == str(10 * GIB)
    mounts = {m["mountPath"]: m["name"] for m in fitting.container(role)["volumeMounts"]}
    (volume,) = (
        v for v in fitting.pods[role]["spec"]["volumes"] if v["name"] == mounts["/dev/shm"]
    )
    assert volume["emptyDir"]["medium"] == "Memory"
    assert 10 * GIB / 0.95 <= int(volume["emptyDir"]["sizeLimit"]) <= 12 * GIB

    for store in ("11.5Gi", "13G", 12 * GIB):
        with pytest.raises(Refused, match=rf"{role}\.objectStore=.* does not fit in .*12Gi"):
            release(store)


def test_no_service_or_ingress_exposes_rays_own_ports():
    release = Release(service={"type": "LoadBalancer"}, **EVERYTHING, **QUICK)
    head = release.groups["head"]
    assert head["serviceType"] == "ClusterIP" and "enableIngress" not in head
    assert release.all("Ingress") == []
    for service in release.all("Service"):
        assert "head" not in selected(release, service["spec"]["selector"])


def test_by_default_nothing_leaves_the_cluster_and_ray_asks_for_its_token(default):
    assert {s["spec"].get("type", "ClusterIP") for s in default.all("Service")} == {"ClusterIP"}
    assert default.cluster["authOptions"] == {"mode": "token"}
    assert default.serve["proxy_location"] == "Disabled"
    assert default.cluster["gcsFaultToleranceOptions"]["redisAddress"] == "pool-redis:6379"


def test_only_the_pool_and_the_operator_reach_rays_own_ports():
    release = Release(**EVERYTHING, **QUICK)
    labels = {component: pod["metadata"]["labels"] for component, pod in release.pods.items()}
    other_pool = Release(name="other", **QUICK).pods["head"]["metadata"]["labels"]
    for source in ({}, FRONTEND, PROMETHEUS, other_pool, labels["vllm"], labels["test"]):
        for target in ("head", "router", "shard", "redis"):
            assert not any(admits(release, source, target, port) for port in (*RAY_PORTS, 52365))
    assert admits(release, OPERATOR, "head", 8265)
    assert admits(release, labels["shard"], "head", 6379)
    assert admits(release, labels["head"], "redis", 6379)


def test_frontends_reach_routers_and_shards_and_prometheus_the_metrics(default):
    settings = default.settings
    data = [("router", settings["port"])]
    data += [("shard", settings["shard_port"] + n) for n in range(PORT_RANGE)]
    metrics = [("router", settings["metrics_port"]), ("shard", settings["shard_metrics_port"])]
    test = default.pods["test"]["metadata"]["labels"]
    for source, opened in ((FRONTEND, data), (test, data), (PROMETHEUS, metrics), ({}, [])):
        assert [door for door in data + metrics if admits(default, source, *door)] == opened


def test_an_empty_list_of_peers_admits_nobody():
    release = Release(networkPolicy={"frontends": [], "prometheus": [], "operator": []}, **QUICK)
    doors = [("head", 8265), ("router", release.settings["port"]), ("router", 8080)]
    assert not any(admits(release, {}, *door) for door in doors)


def test_each_service_and_budget_selects_one_kind_of_pod():
    release = Release(shards=4, **EVERYTHING, **QUICK)
    services = {
        service["metadata"]["name"]: selected(release, service["spec"]["selector"])
        for service in release.all("Service")
    }
    assert services == {
        "pool": {"router"},
        "pool-router-metrics": {"router"},
        "pool-shard-metrics": {"shard"},
        "pool-redis": {"redis"},
        "pool-vllm": {"vllm"},
    }
    (monitor,) = release.all("ServiceMonitor")
    assert [
        service["spec"]["ports"]
        for service in release.all("Service")
        if selects(monitor["spec"]["selector"], service["metadata"]["labels"])
    ] == [
        [{"name": monitor["spec"]["endpoints"][0]["port"], "port": release.settings[setting]}]
        for setting in ("metrics_port", "shard_metrics_port")
    ]
    budget = release.one("PodDisruptionBudget", "pool-shard")["spec"]
    assert selected(release, budget["selector"]["matchLabels"]) == {"shard"}
    assert budget["minAvailable"] == 3


def test_scaling_keeps_the_cluster_and_lets_the_autoscaler_add_pods():
    before, after = (Release(copies=2, shards=n, routers=n, **QUICK) for n in (2, 6))
    assert as_kuberay_compares(before) == as_kuberay_compares(after)
    assert before.serve["applications"][0]["args"] == after.serve["applications"][0]["args"]

    assert before.cluster["enableInTreeAutoscaling"]
    types = _derive_autoscaling_config_from_ray_cr(
        {"metadata": {"name": "pool", "namespace": "default"}, "spec": before.cluster}
    )["available_node_types"]
    assert {"GPU": 1, before.settings["shard_resource"]: 1}.items() <= (
        types["shard"]["resources"].items()
    )
    assert types["shard"]["min_workers"] == 0 and types["shard"]["max_workers"] >= 6


@pytest.mark.parametrize(
    "change", [{"model": "org/other"}, {"revision": "abc"}, {"quant": "mxfp8"}]
)
def test_other_weights_get_a_new_cluster(change):
    assert as_kuberay_compares(Release(**QUICK)) != as_kuberay_compares(Release(**QUICK, **change))


def test_with_existing_secrets_every_rendering_is_the_same():
    values = {name: {"existingSecret": f"my-{name}"} for name in ("auth", "tls", "huggingface")}
    first, second = (Release(**values, **EVERYTHING) for _ in range(2))
    assert first.objects == second.objects
    assert first.all("Secret") == []
    assert "pool-auth" not in str(first.objects) and "pool-tls" not in str(first.objects)


def test_the_hugging_face_token_is_only_in_its_secret():
    release = Release(huggingface={"token": "hf_secret\n"}, **QUICK)
    assert b64decode(release.one("Secret", "pool-huggingface")["data"]["token"]) == b"hf_secret"
    assert "hf_secret" not in str(release.objects)
    assert "HF_TOKEN" in [variable["name"] for variable in release.container("shard")["env"]]


def test_frontends_get_neither_the_key_nor_the_admin_token():
    release = Release(**EVERYTHING, **QUICK)
    for component in ("vllm", "test"):
        pod = release.pods[component]["spec"]
        (tls,) = (volume["secret"] for volume in pod["volumes"] if "secret" in volume)
        assert [item["key"] for item in tls["items"]] == ["ca.crt"]
        assert "admin-token" not in str(pod)


def test_an_rdma_device_comes_with_the_right_to_pin_memory():
    release = Release(shard={"rdmaResource": "rdma/ib"}, **QUICK)
    shard = release.container("shard")
    assert shard["resources"]["limits"]["rdma/ib"] == 1
    assert shard["securityContext"]["capabilities"] == {"add": ["IPC_LOCK"], "drop": ["ALL"]}
    assert release.container("router")["securityContext"]["capabilities"] == {"drop": ["ALL"]}

"""The rendered pods, each in network and mount namespaces of its own. Needs root.

This stands in for KubeRay and the kubelet. The commands, environment, secrets, probes, size of
/dev/shm and Serve config are the chart's; only the paths of volumes and addresses are replaced.
"""

import json
import re
import shlex
import subprocess
from base64 import b64decode
from contextlib import ExitStack
from dataclasses import replace

import pytest

import moeserve
from moeserve.client import AdminClient
from moeserve.kernels.reference import relative_error
from moeserve.wire.credentials import Credentials
from tests import synthetic
from tests.deploy.chart import BIN, Release, run
from tests.deploy.head import Dashboard, http, ray_environment
from tests.network import network
from tests.services import CONTRACT, check_answers, traffic, wait_for

pytestmark = pytest.mark.slow

HOSTS = ("redis", "head", "router", "shard-a", "shard-b", "shard-c")


class Pods:
    def __init__(self, folder, hosts, stack):
        self.folder, self.stack, self.processes = folder, stack, {}
        self.hosts = dict(zip(HOSTS, hosts, strict=True))
        self.model = synthetic.write(folder / "cache/model")
        self.release = self.render(shards=2)
        self.secrets = {
            secret["metadata"]["name"]: {
                k: b64decode(v).decode() for k, v in secret["data"].items()
            }
            for secret in self.release.all("Secret")
        }
        for volume in ("etc/moeserve", "data"):
            (folder / volume).mkdir(parents=True)
        for name, text in self.secrets["pool-tls"].items():
            (folder / "etc/moeserve" / name).write_text(text)
        self.dashboard = Dashboard(f"{self.hosts['head'].address}:8265")
        self.address = f"{self.hosts['router'].address}:{self.release.port('router', 'router')}"

    def render(self, shards):
        one_core = {"resources": {"requests": {"cpu": 1}}}
        return Release(
            model="/cache/model",
            device="cpu",
            shards=shards,
            copies=2,
            routers=1,
            serveProxy={"enabled": True},
            shard=one_core,
            router=one_core,
        )

    def local(self, value):
        text = re.sub(r'"(/cache|/etc/moeserve|/data)', rf'"{self.folder}\1', json.dumps(value))
        return json.loads(text.replace("pool.default.svc:50051", self.address))

    def expand(self, text, variables):
        return re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], text)

    def resolve(self, source, name):
        if secret := source["valueFrom"].get("secretKeyRef"):
            return self.secrets[secret["name"]][secret["key"]]
        assert source["valueFrom"] == {"fieldRef": {"fieldPath": "spec.nodeName"}}
        return f"node-of-{name}"

    def environment(self, name):
        variables = {}
        for entry in self.local(self.release.container(name.split("-")[0])["env"]):
            value = entry["value"] if "value" in entry else self.resolve(entry, name)
            variables[entry["name"]] = self.expand(value, variables)
        return variables

    def credentials(self, component):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in self.environment(component).items():
                patch.setenv(name, value)
            return Credentials.from_env()

    def start(self, name):
        component = name.split("-")[0]
        environment = ray_environment(self.folder) | self.environment(name)
        environment["PATH"] += f":{BIN}"
        if component == "redis":
            words = self.local(self.release.container("redis")["command"])
            script = shlex.join(self.expand(word, environment) for word in words)
        else:
            script = self._ray_start(name, component, environment)
        with (self.folder / f"{name}.log").open("a") as log:
            self.processes[name] = process = self.hosts[name].start(
                "sh", "-ec", script, env=environment, cwd=self.folder, stdout=log, stderr=log
            )
        self.stack.callback(process.wait)
        self.stack.callback(self.hosts[name].power_off)

    def _ray_start(self, name, component, environment):
        group, cluster = self.release.groups[component], self.release.cluster
        resources = self.release.container(component)["resources"]
        flags = group["rayStartParams"] | {
            "node-ip-address": self.hosts[name].address,
            "num-cpus": resources["requests"]["cpu"],
            "resources": json.dumps({k: int(v) for k, v in group.get("resources", {}).items()}),
            "metrics-export-port": self.release.port(component, "metrics"),
        }
        if component == "head":
            password = self.resolve(cluster["gcsFaultToleranceOptions"]["redisPassword"], name)
            flags |= {"dashboard-host": "0.0.0.0", "redis-password": password}
            environment["RAY_REDIS_ADDRESS"] = f"{self.hosts['redis'].address}:6379"
        else:
            flags["address"] = f"{self.hosts['head'].address}:6379"
        words = ["ray", "start", "--block", *["--head"] * (component == "head")]
        (shm,) = (v for v in group["template"]["spec"]["volumes"] if v["name"] == "shm")
        # `ip netns exec` gives each command a mount namespace too.
        return (
            f"mount -t tmpfs -o size={shm['emptyDir']['sizeLimit']} shm /dev/shm; "
            "mkdir -p /tmp/ray; mount -t tmpfs ray /tmp/ray; "
            + shlex.join(words + [f"--{flag}={value}" for flag, value in flags.items()])
        )

    def passes(self, name, kind):
        component, host = name.split("-")[0], self.hosts[name]
        probe = self.release.container(component)[f"{kind}Probe"]
        if "exec" in probe:
            environment = self.environment(name) | {"PATH": f"{BIN}:/usr/sbin:/usr/bin"}
            command = host.command(*probe["exec"]["command"])
            return subprocess.run(command, env=environment, capture_output=True).returncode == 0
        port = self.release.port(component, probe["httpGet"]["port"])
        return bool(http(f"http://{host.address}:{port}{probe['httpGet']['path']}"))

    def status(self):
        with AdminClient(self.address, credentials=self.credentials("test")) as admin:
            return admin.status()


@pytest.fixture(scope="module")
def short_of_a_pod(tmp_path_factory):
    with network(len(HOSTS)) as net, ExitStack() as stack:
        pods = Pods(tmp_path_factory.mktemp("pods"), net.hosts, stack)
        pods.start("redis")
        wait_for(lambda: pods.passes("redis", "readiness"))
        pods.start("head")
        wait_for(lambda: pods.passes("head", "readiness") and pods.dashboard.request())
        pods.dashboard.deploy(pods.local(pods.release.serve))
        pods.start("router")
        pods.start("shard-a")
        yield pods


@pytest.fixture(scope="module")
def pods(short_of_a_pod):
    short_of_a_pod.start("shard-b")
    short_of_a_pod.dashboard.wait_for_routers(1)
    return short_of_a_pod


def test_pods_are_alive_but_not_ready_while_a_shard_waits_for_its_pod(short_of_a_pod):
    pods = short_of_a_pod
    for name in ("head", "router", "shard-a"):
        wait_for(lambda name=name: pods.passes(name, "startup"))
        assert pods.passes(name, "liveness")
    metrics = pods.release.port("router", "pool-metrics")
    wait_for(lambda: http(f"http://{pods.hosts['router'].address}:{metrics}/metrics"), 300)
    assert not pods.passes("router", "readiness") and not pods.passes("shard-a", "readiness")
    assert pods.dashboard.application()["status"] == "DEPLOYING"


def test_pods_are_ready_once_the_experts_are_covered_and_know_their_machine(pods):
    assert all(pods.passes(name, "readiness") for name in ("router", "shard-a", "shard-b"))
    machines = {shard["machine"] for shard in pods.status()["shards"]}
    assert machines == {"node-of-shard-a", "node-of-shard-b"}


def test_a_frontend_with_the_charts_secrets_gets_the_right_answer(pods):
    credentials = pods.credentials("test")
    for route in ("direct", "router"):
        check_answers(pods.address, pods.model, route=route, credentials=credentials)
    with pytest.raises(moeserve.Unauthenticated):
        check_answers(pods.address, pods.model, credentials=replace(credentials, token="wrong"))
    assert http(pods.dashboard.url + "/api/serve/applications/").status_code == 401


def test_the_helm_test_hook_passes(pods):
    environment = ray_environment(pods.folder) | pods.environment("test")
    printed = run(*pods.release.container("test")["command"], env=environment)
    assert "8 experts of layer 0 answered by both routes" in printed


def test_serves_proxy_carries_a_large_batch_and_the_replica_checks_the_token(pods):
    port = pods.release.serve["grpc_options"]["port"]
    proxy = f"{pods.hosts['router'].address}:{port}"
    token = pods.credentials("test").token
    batch = pods.model.batch(16384)
    with moeserve.Client(proxy, route="router", token=token, timeout=120) as client:
        answer = client.forward(0, *batch)
    assert relative_error(answer, pods.model.reference(0, *batch)) < CONTRACT
    with pytest.raises(moeserve.Unauthenticated):
        moeserve.Client(proxy, route="router", token="wrong")


def test_the_benchmark_gets_one_answer_by_every_way_in(pods):
    router, head = pods.hosts["router"], pods.hosts["head"]
    options = f"--ray-address={head.address}:6379 --proxy={router.address}:9000 --repeats=2 --json"
    command = ["moeserve", "bench", "ray-serve", pods.address, *options.split()]
    # Inside the head pod, as with `kubectl exec`: a Ray driver needs its node's sockets.
    inside = ["nsenter", "--net", "--mount", "--target", pods.processes["head"].pid]
    printed = run(*inside, *command, env=ray_environment(pods.folder) | pods.environment("head"))
    results = [json.loads(line) for line in printed.splitlines()]
    assert [result["way"] for result in results] == ["direct", "router", "handle", "proxy"] * 2
    assert max(result["error"] for result in results) < 0.025


def test_an_upgrade_to_more_shards_asks_for_a_pod_and_fails_no_request(pods):
    def demands():
        reply = pods.dashboard.request(path="/api/cluster_status").json()["data"]
        return reply["clusterStatus"]["loadMetricsReport"]["resourceDemand"]

    routers = pods.dashboard.routers().keys()
    with traffic(pods.address, pods.model.folder, credentials=pods.credentials("test")) as flows:
        pods.dashboard.deploy(pods.local(pods.render(shards=3).serve))
        # What the autoscaler sees, and only a pod of the shard group can give.
        ((wanted, count),) = wait_for(demands)
        assert (count, wanted.keys() - {"CPU"}) == (
            1,
            pods.release.groups["shard"]["resources"].keys(),
        )
        flows()
        pods.start("shard-c")
        wait_for(lambda: pods.passes("shard-c", "readiness"))
        wait_for(lambda: not pods.status()["change"])
    assert [bool(shard["experts"]["0"]) for shard in pods.status()["shards"]] == [True] * 3
    assert pods.dashboard.routers().keys() == routers


def test_the_pool_outlives_its_head_pod(pods):
    def processes():
        status = pods.status()
        pids = {shard["pid"] for shard in status["shards"] if shard["state"] == "ready"}
        return status["controller"]["pid"], pids

    controller, shards = processes()
    routers = pods.dashboard.routers().keys()
    with traffic(pods.address, pods.model.folder, credentials=pods.credentials("test")) as flows:
        pods.hosts["head"].power_off()
        flows()
        assert pods.passes("router", "readiness")
        pods.start("head")
        wait_for(
            lambda: (now := processes())[0] not in (None, controller) and now[1] == shards, 300
        )
    assert pods.dashboard.wait_for_routers(1).keys() == routers

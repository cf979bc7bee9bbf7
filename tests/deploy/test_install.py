"""The chart against a real API server and scheduler. With no kubelet, no pod ever starts."""

import contextlib
import gzip
import json
import os
import re
import secrets
import subprocess
from collections import Counter

import pytest
import trustme
import yaml

from moeserve.bench.chaos_faults import free_port
from tests.deploy.chart import BIN, CHART, EXAMPLES, ROOT, Refused, Release, run
from tests.services import wait_for

pytestmark = pytest.mark.slow


class Kube:
    def __init__(self, folder):
        self.env = os.environ | {"KUBECONFIG": str(folder / "config"), "HOME": str(folder)}

    def helm(self, *arguments):
        return run(BIN / "helm", *arguments, env=self.env)

    def ctl(self, *arguments, input=None):
        return run(BIN / "kubectl", *arguments, input=input, env=self.env)

    def succeeds(self, *arguments):
        with contextlib.suppress(Refused):
            return self.ctl(*arguments)

    def get(self, *arguments):
        return json.loads(self.ctl("get", *arguments, "-ojson"))

    def create(self, items, *arguments):
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        return self.ctl("create", "--validate=strict", "-f-", *arguments, input=listed)


@pytest.fixture(scope="module")
def kube(tmp_path_factory, test_data):
    folder = tmp_path_factory.mktemp("kube")
    kube, token, port = Kube(folder), secrets.token_hex(), free_port()
    etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    trustme.CA().private_key_pem.write_to_path(folder / "key")
    server = {
        "server": f"https://127.0.0.1:{port}",
        "certificate-authority": str(folder / "apiserver.crt"),
    }
    config = {
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    }
    (folder / "config").write_text(json.dumps(config))

    with contextlib.ExitStack() as stack:

        def start(program, flags):
            log = stack.enter_context(open(folder / f"{program}.log", "w"))
            command = [BIN / program, *flags.split()]
            process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)

        start(
            "etcd",
            f"--listen-client-urls={etcd} --advertise-client-urls={etcd} "
            f"--listen-peer-urls={peer} --unsafe-no-fsync",
        )
        start(
            "kube-apiserver",
            f"--etcd-servers={etcd} --secure-port={port} --bind-address=127.0.0.1 "
            "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir=. "
            "--token-auth-file=tokens --service-account-issuer=test "
            "--service-account-key-file=key --service-account-signing-key-file=key "
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
        )
        wait_for(lambda: kube.succeeds("get", "--raw=/readyz"))
        start("kube-scheduler", "--kubeconfig=config --leader-elect=false --secure-port=0")
        for path in (test_data / "kuberay-crds").glob("*.yaml.gz"):
            definition = gzip.decompress(path.read_bytes()).decode()
            kube.ctl("apply", "--server-side", "-f-", input=definition)
        wait_for(lambda: kube.succeeds("wait", "--for=condition=Established", "crd", "--all"))
        yield kube


def as_pod(template, name, **labels):
    metadata = {"name": name, "labels": template["metadata"]["labels"] | labels}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


def test_install_upgrade_rollback_and_uninstall_keep_the_secrets_and_leave_nothing(kube):
    def state():
        config = yaml.safe_load(kube.get("rayservice/pool")["spec"]["serveConfigV2"])
        shards = config["applications"][0]["deployments"][0]["user_config"]["shards"]
        return shards, [kube.get(f"secret/pool-{name}")["data"] for name in ("auth", "tls")]

    notes = kube.helm("install", "pool", CHART, "--set=model=org/model")
    assert "pool.default.svc:50051" in notes
    _, generated = state()
    assert len(set(generated[0].values())) == 3

    upgrade = ("upgrade", "pool", CHART, "--reuse-values")
    kube.helm(*upgrade, "--set=shards=4,vllm.enabled=true,serveProxy.enabled=true")
    assert state() == (4, generated)
    kube.helm(*upgrade, "--set=suspend=true,quant=mxfp8")
    assert kube.get("rayservice/pool")["spec"]["suspend"] is True
    with pytest.raises(Refused, match="delete the secret pool-tls"):
        kube.helm(*upgrade, "--set=tls.extraDnsNames={experts.example.com}")

    kube.helm("rollback", "pool", "1")
    assert state() == (1, generated)

    kube.helm("uninstall", "pool")
    kinds = "rayservice,secret,service,networkpolicy,pdb,statefulset,deployment"
    assert kube.get(kinds, "-l", "app.kubernetes.io/instance=pool")["items"] == []


def test_the_helm_commands_in_the_docs_work_in_order(kube):
    page = (ROOT / "docs/deployment.md").read_text()
    commands = re.findall(r"^helm (\w+ pool\b.*?)(?:  +#.*)?$", page, re.M)
    commands = [command for command in commands if not command.startswith("test")]
    assert {command.split()[0] for command in commands} == {
        *("install", "upgrade", "rollback", "uninstall")
    }
    for command in commands:
        kube.helm(*command.replace("helm/moeserve", str(CHART)).split())


def test_the_api_server_rejects_a_malformed_rayservice(kube):
    service = Release().one("RayService", "pool")
    service["spec"]["rayClusterConfig"]["authOption"] = {"mode": "token"}
    with pytest.raises(Refused, match=r"unknown field .*authOption"):
        kube.create([service])


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_installs_and_its_pods_meet_the_restricted_security_standard(kube, example):
    namespace = f"--namespace={example.stem}"
    kube.ctl("create", "namespace", example.stem)
    kube.ctl("label", "namespace", example.stem, "pod-security.kubernetes.io/enforce=restricted")
    # The Prometheus operator's definitions are not installed.
    kube.helm(
        "install", "pool", CHART, "-f", example, namespace, "--set=serviceMonitor.enabled=false"
    )

    pods = Release(example, faultTolerance={"redis": {"persistence": {"enabled": False}}}).pods
    items = [as_pod(template, name) for name, template in pods.items()]
    assert kube.create(items, namespace, "--dry-run=server").count("created") == len(pods)


@pytest.mark.parametrize(("gpus", "placed"), [((8, 8), [4, 4]), ((8, 0), [4]), ((8, 1), [1, 4])])
def test_the_scheduler_never_puts_more_than_one_copys_shards_on_a_node(kube, gpus, placed):
    site = "site-" + "-".join(map(str, gpus))
    nodes = [
        {
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {
                "name": f"{site}-{index}",
                "labels": {"kubernetes.io/hostname": f"{site}-{index}", "site": site},
            },
            "status": {
                "allocatable": {"cpu": 96, "memory": "1Ti", "pods": 100, "nvidia.com/gpu": count}
            },
        }
        for index, count in enumerate(gpus)
    ]
    values = {"nodeSelector": {"site": site}, "maxPerNode": 4}
    template = Release(shards=8, copies=2, shard=values).pods["shard"]
    pods = [as_pod(template, f"{site}-{n}", **{"ray.io/cluster": site}) for n in range(8)]
    kube.create(nodes)
    kube.create(pods)

    def decided():
        items = kube.get("pods", "-l", f"ray.io/cluster={site}")["items"]
        bound = [pod["spec"]["nodeName"] for pod in items if "nodeName" in pod["spec"]]
        tried = all(pod["status"].get("conditions") for pod in items)
        return tried and len(bound) >= sum(placed) and Counter(bound)

    assert sorted(wait_for(decided).values()) == placed

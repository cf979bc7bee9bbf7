"""deploy/serve.yaml on a real Ray. tests/deploy/test_pods.py adds nodes, TLS and Serve's proxy."""

import copy
import os
import re
import signal
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass

import psutil
import pytest
import yaml

import moeserve
from moeserve.bench.chaos_faults import free_port
from moeserve.client import AdminClient
from moeserve.spec.settings import Settings
from tests import synthetic
from tests.deploy.chart import ROOT, run
from tests.deploy.head import Dashboard, http, ray_environment
from tests.services import check_answers, running, traffic, wait_for

CONFIG = (ROOT / "deploy/serve.yaml").read_text()
MODEL = yaml.safe_load(CONFIG)["applications"][0]["args"]["model"]

THROUGH_A_HANDLE = """
import pytest, moeserve
from moeserve.kernels.reference import relative_error
from tests import synthetic
from tests.manual import run_example

model = synthetic.build()
batch = model.batch()
names = dict(zip(("hidden", "topk_ids", "topk_weights"), batch))
ran = run_example("docs/deployment.md", layer=1, **names)
print("error", relative_error(ran["y"], model.reference(1, *batch)))
with pytest.raises(moeserve.InvalidRequest, match="layer 7"):
    ran["handle"].forward.remote(7, *batch).result()
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return synthetic.write(tmp_path_factory.mktemp("model"))


def settings_of(args):
    from moeserve.cluster.application import build

    (settings,) = build(args)._bound_deployment.init_args
    return settings


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("50051", '"50051"').replace("127.0.0.1", "'127.0.0.1'  "),
        lambda text: "---\n" + text.rstrip(),
    ],
    ids=["plain", "notepad", "quoted", "document-marker"],
)
def test_the_config_gives_the_same_settings_however_it_is_saved(save, model, tmp_path):
    path = tmp_path / "serve.yaml"
    path.write_bytes(save(CONFIG.replace(MODEL, str(model.folder))).encode())
    with path.open() as file:  # as `serve run` reads it
        (application,) = yaml.safe_load(file)["applications"]
    assert settings_of(application["args"]) == Settings(str(model.folder), port=50051)


def test_args_may_leave_the_shard_count_to_user_config(model):
    assert settings_of({"model": model.folder, "tp": "2", "copies": 2}).shards == 4


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"shard": 2}, "unknown setting shard"),
        ({"tp": "two"}, "--tp is 'two'"),
        ({"tp": None}, "--tp is None"),
        ({"revision": 1234567}, "--revision is 1234567"),
        ({"ray_address": "auto"}, "ray_address"),
        ({"tp": 4}, "--tp 4 cannot split"),
        ({"model": "/no/such/folder"}, "/no/such/folder"),
    ],
)
def test_bad_args_are_refused_before_anything_starts(args, message, model):
    with pytest.raises(moeserve.Error, match=message):
        settings_of({"model": model.folder} | args)


def test_only_replicas_of_one_application_share_a_port():
    from moeserve.cluster.replica import claim

    port = free_port()
    refused = pytest.raises(moeserve.InvalidRequest, match="in use by the application first")
    with claim(port, "first"), claim(port, "first"), refused:
        claim(port, "second")
    claim(port, "second").close()


@dataclass
class Deployed:
    dashboard: Dashboard
    environment: dict
    config: dict
    address: str

    def edited(self, routers=1, shards=2, **args):
        config = copy.deepcopy(self.config)
        (application,) = config["applications"]
        application["args"] |= args
        application["deployments"][0] |= {
            "num_replicas": routers,
            "user_config": {"shards": shards},
        }
        return config

    def status(self):
        with AdminClient(self.address) as admin:
            return admin.status()

    def wait_for_shards(self, count, without=None):
        def settled():
            status = self.status()
            pids = [shard["pid"] for shard in status["shards"] if shard["state"] == "ready"]
            changing = status.get("change") or status["controller"]["state"] != "ready"
            gone = without not in (*pids, status["controller"]["pid"])
            return status["ready"] and not changing and len(pids) == count and gone and pids

        return wait_for(settled)


@pytest.fixture(scope="module")
def deployed(model, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    gcs, dashboard, port = free_port(), free_port(), free_port()
    text = CONFIG.replace(MODEL, str(model.folder)).replace("50051", str(port))
    (home / "serve.yaml").write_text("\ufeff" + text, newline="\r\n")
    environment = ray_environment(home) | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

    with ExitStack() as stack:

        def start(command):
            process = psutil.Popen(command.split(), env=environment, cwd=home)
            stack.callback(end, process)

        def end(process):
            for member in [*process.children(recursive=True), process]:
                if running(member.pid):
                    member.kill()
            process.wait()

        # A socket's path is limited in length, and pytest's folders are deep.
        temporary = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        start(
            f"ray start --head --block --node-ip-address=127.0.0.1 --port={gcs} "
            f"--dashboard-port={dashboard} --dashboard-agent-listen-port=0 "
            f"--ray-client-server-port={free_port()} --min-worker-port=0 --max-worker-port=0 "
            f"--object-store-memory=80000000 --temp-dir={temporary}"
        )
        wait_for(lambda: http(f"http://127.0.0.1:{dashboard}/api/gcs_healthz"))
        environment["RAY_ADDRESS"] = f"127.0.0.1:{gcs}"
        start("serve run serve.yaml")
        address = f"127.0.0.1:{port}"
        service = Deployed(
            Dashboard(f"127.0.0.1:{dashboard}"), environment, yaml.safe_load(text), address
        )
        service.dashboard.wait_for_routers(1)
        yield service


@pytest.mark.slow
def test_serve_run_answers_by_both_routes_and_through_a_handle(deployed, model):
    for route in ("direct", "router"):
        check_answers(deployed.address, model, route=route)
    assert len(deployed.status()["shards"]) == 2
    printed = run("python", "-c", THROUGH_A_HANDLE, env=deployed.environment, cwd=ROOT)
    assert float(re.findall(r"^error (.*)", printed, re.MULTILINE)[0]) < 0.06


@pytest.mark.slow
def test_routers_and_shards_scale_without_a_failed_request(deployed, model):
    dashboard = deployed.dashboard
    (first,) = dashboard.routers()
    with traffic(deployed.address, model.folder) as flows:
        dashboard.deploy(deployed.edited(routers=2, shards=3))
        deployed.wait_for_shards(3)
        assert first in dashboard.wait_for_routers(2)
        flows()
        dashboard.deploy(deployed.edited(routers=1, shards=2))
        dashboard.wait_for_routers(1)
        deployed.wait_for_shards(2)


@pytest.mark.slow
def test_a_reloading_shard_makes_the_router_unready_but_never_restarts_it(deployed, model):
    routers = deployed.dashboard.routers().keys()
    victim = deployed.wait_for_shards(2)[0]
    os.kill(victim, signal.SIGKILL)
    wait_for(lambda: not deployed.status()["ready"])
    deployed.wait_for_shards(2, without=victim)
    check_answers(deployed.address, model)
    assert deployed.dashboard.routers().keys() == routers


@pytest.mark.slow
def test_a_mistyped_shard_count_is_reported_and_the_pool_keeps_serving(deployed, model):
    routers = deployed.dashboard.routers().keys()
    deployed.dashboard.deploy(deployed.edited(shards="too"))
    assert "--shards is 'too'" in wait_for(lambda: deployed.status()["error"])
    check_answers(deployed.address, model)
    deployed.dashboard.deploy(deployed.edited(shards="2"))
    wait_for(lambda: not deployed.status()["error"])
    assert deployed.dashboard.wait_for_routers(1).keys() == routers


@pytest.mark.slow
def test_deleting_the_application_ends_every_shard(deployed):
    pids = [*deployed.wait_for_shards(2), deployed.status()["controller"]["pid"]]
    deployed.dashboard.deploy(deployed.config | {"applications": []})
    wait_for(lambda: not any(map(running, pids)))

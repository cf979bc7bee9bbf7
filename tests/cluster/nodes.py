"""A Ray cluster of separate hosts, whose head keeps its state in Redis."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import trustme

from moeserve.cluster.runtime import OBJECT_STORE_BYTES
from moeserve.wire.credentials import VARIABLES, Credentials
from tests.network import Host, network
from tests.services import wait_for

GCS_PORT, REDIS_PORT = 6379, 6380
REDIS = shutil.which("redis-server", path=f".tools/kube/bin:{os.environ['PATH']}")


@dataclass
class Cluster:
    head: Host
    store: Host
    workers: list[Host]
    outside: str  # the address from which this process reaches them
    credentials: Credentials
    folder: Path
    started: list[subprocess.Popen] = field(default_factory=list)

    def run(self, host, *arguments):
        secrets = {VARIABLES[k]: v for k, v in vars(self.credentials).items() if v}
        environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")} | secrets
        environment |= {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": "for-ray",
            "RAY_TMPDIR": str(self.folder),
            "RAY_REDIS_ADDRESS": f"{self.store.address}:{REDIS_PORT}",
            "RAY_gcs_rpc_server_reconnect_timeout_s": "600",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            # A dead node is noticed in about 12 s instead of a minute.
            "RAY_health_check_period_ms": "1000",
            "RAY_health_check_timeout_ms": "2000",
            "RAY_health_check_failure_threshold": "4",
        }
        with (self.folder / f"{host.address}.log").open("ab") as log:
            self.started.append(host.start(*arguments, env=environment, stdout=log, stderr=log))
        return self.started[-1]

    def start_head(self):
        (self.folder / "ray/ray_current_cluster").unlink(missing_ok=True)  # as on a new machine
        options = "--head", f"--port={GCS_PORT}", "--num-cpus=0", "--include-dashboard=false"
        assert self._start_node(self.head, *options).wait() == 0, self.log(self.head)

    def start_workers(self):
        address = f"--address={self.head.address}:{GCS_PORT}"
        for host in self.workers:  # in turn: nodes that share a folder pick names by looking in it
            assert self._start_node(host, address, "--num-cpus=1").wait() == 0, self.log(host)

    def serve(self, host, model):
        """Each call adds a router to the same pool."""
        ray = f"{self.head.address}:{GCS_PORT}"
        # The hosts share a process table, from which Ray would pick any node as the local one.
        program = (
            f"import functools, ray; ray.init = functools.partial(ray.init, "
            f"_node_ip_address={host.address!r}); import moeserve.__main__"
        )
        options = f"--ray-address={ray} --host=0.0.0.0 --device=cpu --name=n --shards=3 --copies=2"
        process = self.run(host, sys.executable, "-c", program, "serve", model, *options.split())
        wait_for(lambda: "Serving" in self.log(host) or process.poll() is not None)
        assert process.poll() is None, self.log(host)
        return process

    def log(self, host):
        return (self.folder / f"{host.address}.log").read_text()

    def _start_node(self, host, *options):
        return self.run(
            host,
            *(sys.executable, "-m", "tests.ray_node", "start", *options),
            f"--node-ip-address={host.address}",
            f"--object-store-memory={OBJECT_STORE_BYTES}",
        )


def _credentials(folder):
    authority = trustme.CA()
    certificate = authority.issue_cert("moeserve")
    paths = {name: str(folder / f"{name}.pem") for name in ("ca", "cert", "key")}
    authority.cert_pem.write_to_path(paths["ca"])
    certificate.cert_chain_pems[0].write_to_path(paths["cert"])
    certificate.private_key_pem.write_to_path(paths["key"])
    return Credentials(token="frontend", admin_token="admin", server_name="moeserve", **paths)


def _listens(host, port):
    with socket.socket() as probe:
        return probe.connect_ex((host.address, port)) == 0


@contextmanager
def cluster(workers):
    with ExitStack() as stack:
        # Not under pytest's folder, whose paths are too long for Ray's Unix sockets.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        started = []
        stack.callback(lambda: [process.wait() for process in started])
        hosts = stack.enter_context(network(workers + 2))
        head, store, *others = hosts.hosts
        nodes = Cluster(head, store, others, hosts.address, _credentials(folder), folder, started)
        options = "--port", REDIS_PORT, "--save", "", "--protected-mode", "no", "--dir", folder
        nodes.run(store, REDIS, *options)
        wait_for(lambda: _listens(store, REDIS_PORT))
        nodes.start_head()
        nodes.start_workers()
        yield nodes

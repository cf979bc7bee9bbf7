"""A Ray head with its dashboard, whose REST API is how KubeRay and `serve deploy` drive Serve."""

import os
import secrets
import sys
from contextlib import suppress
from pathlib import Path

import requests

from tests.services import wait_for

TOKEN = secrets.token_hex()


def ray_environment(home):
    """For every Ray process of a test, with nothing in it that Ray could report to."""
    # Without this file the dashboard asks the clouds' metadata addresses where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": TOKEN,
    }


def http(url, method="GET", **options):
    """The response, or None if nothing answers."""
    with requests.Session() as session, suppress(requests.ConnectionError, requests.Timeout):
        session.trust_env = False
        return session.request(method, url, timeout=60, **options)


class Dashboard:
    def __init__(self, address):
        self.url = f"http://{address}"

    def request(self, method="GET", path="/api/serve/applications/", **options):
        headers = {"Authorization": f"Bearer {TOKEN}"}
        return http(self.url + path, method, headers=headers, **options)

    def deploy(self, config):
        response = self.request("PUT", json=config)
        assert response.ok, response.text

    def application(self, name="moeserve"):
        response = self.request()
        return response.json()["applications"].get(name, {}) if response else {}

    def routers(self):
        """The running replicas, by id."""
        router = self.application().get("deployments", {}).get("Router", {})
        replicas = router.get("replicas", [])
        return {r["replica_id"]: r for r in replicas if r["state"] == "RUNNING"}

    def wait_for_routers(self, count):
        def running():
            application = self.application()
            assert application.get("status") != "DEPLOY_FAILED", application
            routers = self.routers()
            return application.get("status") == "RUNNING" and len(routers) == count and routers

        return wait_for(running, 300)

"""The Helm chart, rendered."""

import json
import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm/moeserve"
BIN = ROOT / ".tools/kube/bin"
EXAMPLES = sorted((CHART / "examples").glob("*.yaml"))


class Refused(Exception):
    """A command failed; the message is what it printed."""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if done.returncode:
        raise Refused(done.stdout + done.stderr)
    return done.stdout


class Release:
    """The objects that `helm template pool` gives."""

    def __init__(self, example=None, name="pool", **values):
        files = (
            ["-f", example] if example else ["--set", "model=org/model"] * ("model" not in values)
        )
        text = run(BIN / "helm", "template", name, CHART, *files, "-f-", input=json.dumps(values))
        self.objects = [item for item in yaml.load_all(text, yaml.CSafeLoader) if item]
        self.spec = self.one("RayService", name)["spec"]
        self.cluster = self.spec["rayClusterConfig"]
        self.serve = yaml.safe_load(self.spec["serveConfigV2"])
        self.groups = {group["groupName"]: group for group in self.cluster["workerGroupSpecs"]}
        self.groups["head"] = self.cluster["headGroupSpec"]

    def all(self, kind):
        return [item for item in self.objects if item["kind"] == kind]

    def one(self, kind, name):
        (found,) = (item for item in self.all(kind) if item["metadata"]["name"] == name)
        return found

    @property
    def pods(self):
        """One pod of each component, as its owner would create it."""
        owners = [item["spec"] for item in self.all("StatefulSet") + self.all("Deployment")]
        pods = [owner["template"] for owner in [*self.groups.values(), *owners]] + self.all("Pod")
        return {pod["metadata"]["labels"]["app.kubernetes.io/component"]: pod for pod in pods}

    def container(self, component):
        return self.pods[component]["spec"]["containers"][0]

    def port(self, component, name):
        ports = {port["name"]: port["containerPort"] for port in self.container(component)["ports"]}
        return ports.get(name, name)

    @property
    def settings(self):
        (application,) = self.serve["applications"]
        return application["args"] | application["deployments"][0]["user_config"]

"""A package imports only those above it, and the light ones stay light."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import moeserve

PACKAGE = Path(moeserve.__file__).parent
ORDER = [
    "errors",
    "spec",
    "kernels",
    "checkpoint",
    "v1",
    "wire",
    "metrics",
    "shard",
    "router",
    "cluster",
    "client",
    "frontends",
    "bench",
    "cli",
]
# The packages that may use each library of an extra.
USERS = {
    "ray": {"cluster", "bench"},
    "transformers": {"frontends", "bench", "cli"},
    "vllm": {"frontends", "bench"},
}


def imported(source, package):
    """Every dotted name that `source` imports, inside functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def forbidden(source, package, owner):
    found = []
    for name in imported(source, package):
        library, *parts = name.split(".")
        if library == "moeserve" and parts:
            # A public name counts as the module that defines it.
            part = parts[0]
            if part in moeserve.__all__:
                part = moeserve._LAZY.get(part, "moeserve.errors").split(".")[1]
            if ORDER.index(part) > ORDER.index(owner):
                found.append(name)
        elif owner not in USERS.get(library, {owner}):
            found.append(name)
    return found


def test_a_package_imports_only_those_above_it():
    faults = {}
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        if not parts[0].startswith("__"):
            assert parts[0] in ORDER, f"give {parts[0]} its place in ORDER"
            package = ".".join(["moeserve", *parts[:-1]])
            if names := forbidden(path.read_text(), package, parts[0]):
                faults["/".join(parts)] = names
    assert faults == {}


@pytest.mark.parametrize(
    "source",
    [
        "import moeserve.router.service",
        "from moeserve import router",
        "from moeserve import Client",
        "from ..router import service",
        "def late():\n    import ray.serve",
    ],
)
def test_each_way_of_importing_is_seen(source):
    assert len(forbidden(source, "moeserve.shard", "shard")) == 1


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        (
            [
                "cli.main",
                "wire.admin",
                *(f"spec.{path.stem}" for path in PACKAGE.glob("spec/[!_]*.py")),
            ],
            {"torch", *USERS},
        ),
        (["client"], {*USERS}),
    ],
    ids=["spec-and-cli", "client"],
)
def test_importing_loads_no_heavy_library_that_is_not_needed(modules, absent):
    imports = ", ".join(f"moeserve.{module}" for module in modules)
    command = [sys.executable, "-c", f"import sys, {imports}; print(*sys.modules)"]
    assert absent & set(subprocess.check_output(command, text=True).split()) == set()

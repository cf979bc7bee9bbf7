"""The package as users install it: outside the checkout, with only what it declares.

Dependencies are linked from the development environment instead of being downloaded again.
"""

import os
import re
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from tests import miniatures, synthetic
from tests.deploy.chart import ROOT, Refused, run
from tests.frontends.logits import write_tokenizer
from tests.pools import pool
from tests.services import CONTRACT

pytestmark = pytest.mark.slow

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SITE = Path(sysconfig.get_path("purelib"))


def closure(requirements):
    """The installed distributions that `requirements` bring in."""
    seen, waiting = set(), [(line, "") for line in requirements]
    while waiting:
        line, extra = waiting.pop()
        wanted = Requirement(line)
        if wanted.marker is None or wanted.marker.evaluate({"extra": extra}):
            for key in {(wanted.name, extra) for extra in {"", *wanted.extras}} - seen:
                seen.add(key)
                waiting += [(line, key[1]) for line in distribution(wanted.name).requires or []]
    return [distribution(name) for name in {name for name, _ in seen}]


class Installation:
    def __init__(self, folder, source, *extras):
        self.folder = folder
        venv.create(folder, symlinks=True)
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        project = PROJECT["project"]
        requirements = ["pip", *PROJECT["build-system"]["requires"], *project["dependencies"]]
        requirements += [
            line for extra in extras for line in project["optional-dependencies"][extra]
        ]
        entries = {file.parts[0] for each in closure(requirements) for file in each.files}
        for entry in entries - {"..", "__pycache__"}:
            (self.site / entry).symlink_to(SITE / entry)
        wanted = f"moeserve[{','.join(extras)}] @ {source}"
        # pip's cache would answer with the wheel of an older sdist that had the same path.
        options = ["--no-index", "--no-build-isolation", "--no-cache-dir"]
        self.run("python", "-m", "pip", "install", *options, wanted)

    def run(self, program, *arguments):
        environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        return run(self.folder / "bin" / program, *arguments, cwd=self.folder, env=environment)


@pytest.fixture(scope="module")
def commit():
    return run("git", "rev-parse", "HEAD", cwd=ROOT).strip()


@pytest.fixture(scope="module")
def sources(commit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    return {
        "wheel": wheel.as_uri(),
        "sdist": sdist.as_uri(),
        "git": f"git+file://localhost{ROOT}@{commit}",
    }


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tokenizer(miniatures.write(tmp_path_factory.mktemp("model"), "granitemoe"))


@pytest.fixture(scope="module")
def expected_text(model):
    with pool(model) as running:
        arguments = ["generate", model, "Hello", "--max-tokens=8", "--connect", running.address]
        return run(sys.executable, "-m", "moeserve", *arguments)


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_it_installs_whole_and_generates_text(
    kind, commit, sources, model, expected_text, tmp_path
):
    installed = Installation(tmp_path, sources[kind], "server", "transformers")
    tracked = run("git", "ls-tree", "-r", "--name-only", commit, "moeserve", cwd=ROOT).split()
    assert {"moeserve/py.typed", "moeserve/v1/experts_pb2.pyi"} <= {*tracked}
    assert [name for name in tracked if not (installed.site / name).is_file()] == []

    text = installed.run("moeserve", "generate", model, "Hello", "--max-tokens=8", "--shards=2")
    assert text.strip() and text == expected_text


def test_the_files_that_the_dockerfile_copies_build_the_same_wheel(sources, tmp_path):
    copies = re.findall(
        r"^COPY (?!--from)(.+) \S+$", (ROOT / "deploy/Dockerfile").read_text(), re.M
    )
    names = " ".join(copies).split()
    allowed = re.findall(r"^!(.+)$", (ROOT / "deploy/Dockerfile.dockerignore").read_text(), re.M)
    assert names == allowed
    run("cp", "-r", *names, tmp_path, cwd=ROOT)
    run(sys.executable, "-m", "build", "--no-isolation", "--wheel", tmp_path)
    wheels = [*(tmp_path / "dist").glob("*.whl"), sources["wheel"].removeprefix("file://")]
    first, second = (set(zipfile.ZipFile(wheel).namelist()) for wheel in wheels)
    assert first == second


def test_a_frontend_needs_no_ray(sources, tmp_path):
    installed = Installation(tmp_path / "venv", sources["wheel"])
    assert not any((installed.site / name).exists() for name in ("ray", "transformers"))
    model = synthetic.write(tmp_path / "model")
    batch = model.batch()
    torch.save((batch, model.reference(0, *batch)), tmp_path / "case.pt")
    script = """if True:
        import sys, torch, moeserve
        batch, expected = torch.load(sys.argv[2])
        for route in ("direct", "router"):
            with moeserve.Client(sys.argv[1], route=route) as client:
                print(float((client.forward(0, *batch) - expected).norm() / expected.norm()))
    """
    with pool(model.folder) as running:
        printed = installed.run("python", "-c", script, running.address, tmp_path / "case.pt")
    assert [float(error) < CONTRACT for error in printed.split()] == [True, True]

    with pytest.raises(Refused, match=r"^error: .*pip install .*server"):
        installed.run("moeserve", "serve", model.folder)

"""The command line, run as its users run it."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

import psutil
import pytest

from moeserve.bench.chaos_faults import free_port
from moeserve.wire.address import is_loopback
from tests import synthetic
from tests.manual import blocks
from tests.services import check_answers, wait_for

COMMAND = [sys.executable, "-m", "moeserve"]
_WRONG_TOKEN = "import os; os.environ['MOESERVE_ADMIN_TOKEN'] = 'wrong'"


def moeserve(*arguments, prelude=""):
    program = f"import sys\n{prelude}\nfrom moeserve.cli.main import main\nmain()"
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return synthetic.write(tmp_path_factory.mktemp("cli") / "[red]model")


@contextmanager
def serving(model, *options):
    """In a process group of its own, as a terminal would start it."""
    process = subprocess.Popen(
        [*COMMAND, "serve", model.folder, "--device=cpu", *options],
        env={name: value for name, value in os.environ.items() if not name.startswith("RAY_")},
        cwd=model.folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    with process:
        try:
            yield process
        finally:
            process.terminate()


def started_by(model):
    """Orphans too: all of them work in the model's folder."""
    everyone = psutil.process_iter(["cwd", "name"])
    return [other for other in everyone if other.info["cwd"] == str(model.folder)]


@pytest.mark.parametrize("command", ["", "serve", "status", "bench chaos"])
def test_help_needs_neither_torch_nor_ray(command):
    block = "sys.modules.update(dict.fromkeys(['torch', 'ray', 'grpc', 'numpy', 'transformers']))"
    result = moeserve(*command.split(), "--help", prelude=block)
    assert (result.returncode, result.stderr) == (0, "")
    assert "Usage" in result.stdout


def test_every_setting_has_a_flag():
    from dataclasses import fields
    from inspect import signature

    from moeserve.cli.serve import command
    from moeserve.spec.settings import Settings

    assert signature(command).parameters.keys() - {"context"} == {f.name for f in fields(Settings)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("serve m --shards 3 --tp 2", "use --shards 2, 4, 6"),
        ("serve /no/such/folder", "neither a folder nor a Hugging Face name"),
        ("status nowhere", "is not HOST:PORT"),
    ],
)
def test_an_error_is_one_line_without_a_traceback(arguments, message):
    result = moeserve(*arguments.split())
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    assert line.startswith("error: ")
    assert message in line


def test_a_ray_cluster_that_is_not_there_is_named(model):
    ray = f"127.0.0.1:{free_port()}"
    result = moeserve("serve", model.folder, "--port=0", "--ray-address", ray)
    assert result.stderr.startswith(f"error: cannot reach the Ray cluster at {ray}")


def test_asking_for_a_gpu_where_there_is_none_names_the_cause(model):
    hidden = "import os; os.environ['CUDA_VISIBLE_DEVICES'] = ''"
    result = moeserve("serve", model.folder, "--port=0", "--device=cuda", prelude=hidden)
    assert result.stderr.startswith("error: --device is cuda, but torch ")


def test_status_asks_the_address_that_frontends_use():
    result = moeserve("status", prelude="import os; os.environ['MOESERVE_ADDRESS'] = 'nowhere'")
    assert "'nowhere' is not HOST:PORT" in result.stderr


def test_a_missing_extra_is_named(model):
    result = moeserve("serve", model.folder, prelude="sys.modules['ray'] = None")
    assert result.returncode == 1
    assert result.stderr == "error: serving needs Ray: pip install 'moeserve[server]'\n"


def test_a_service_is_on_loopback_can_be_managed_and_leaves_no_process_after_ctrl_c(model):
    with serving(model, "--port=0") as process:
        address = process.stdout.readline().split()[-1]
        check_answers(address, model)
        started = started_by(model)
        assert {"gcs_server", "raylet"} <= {other.name() for other in started}
        sockets = [socket for other in started for socket in other.net_connections()]
        assert all(is_loopback(end.ip) for s in sockets for end in (s.laddr, s.raddr) if end)

        assert moeserve("scale", address, "--shards=2").stdout == "Serving on 2 shard(s)\n"
        assert "Moved or copied" in moeserve("rebalance", address).stdout
        table = moeserve("status", address).stdout
        assert "[red]model" in table.replace("\n", "")
        with subprocess.Popen(
            [*COMMAND, "status", address, "--json", "--watch"],
            stdout=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # `make &` ignores it
        ) as watch:
            first, second = (json.loads(watch.stdout.readline()) for _ in range(2))
            watch.send_signal(signal.SIGINT)
        assert (watch.returncode, first["ready"], second["ready"]) == (0, True, True)
        for shard in second["shards"]:
            assert (shard["node"], shard["device"], shard["state"]) == ("127.0.0.1", "cpu", "ready")
            assert shard["pid"] in {other.pid for other in started_by(model)}
            assert str(shard["pid"]) in table
            assert psutil.Process(shard["pid"]).nice() == psutil.Process().nice()

        os.killpg(process.pid, signal.SIGINT)
        _, errors = process.communicate(timeout=120)
    assert process.returncode == 0
    assert errors.splitlines() == [
        f"{stage}: done" for stage in ("Start shards", "Download", "Load", "Warm up")
    ]
    assert started_by(model) == []


@pytest.mark.parametrize(
    "moment", ["ray::ShardActor", pytest.param("gcs_server", marks=pytest.mark.slow)]
)
def test_sigterm_during_the_start_leaves_no_process(model, moment):
    with serving(model, f"--port={free_port()}") as process:
        wait_for(lambda: any(other.info["name"].startswith(moment) for other in started_by(model)))
        process.terminate()
        _, errors = process.communicate(timeout=120)
    assert (process.returncode, "Traceback" in errors) == (0, False)
    assert started_by(model) == []


@pytest.mark.slow
def test_the_manuals_secure_service_shows_its_tokens_in_no_log_status_or_command_line(
    model, tmp_path, monkeypatch
):
    *setup, start = blocks("docs/security.md", "sh")[0].strip().splitlines()
    script = "\n".join([*setup, f"{start.partition(' moeserve serve')[0]} env"])
    printed = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, text=True)
    variables = dict(re.findall(r"^(MOESERVE_T(?:OKEN|LS_\w+))=(.*)", printed, re.MULTILINE))
    variables |= {"MOESERVE_SECOND_TOKEN": uuid4().hex, "MOESERVE_ADMIN_TOKEN": uuid4().hex}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    with serving(model, "--port=0") as process:
        address = process.stdout.readline().split()[-1]
        check_answers(address, model)
        assert moeserve("scale", address, "--shards=2").returncode == 0
        assert "token" in moeserve("status", address, prelude=_WRONG_TOKEN).stderr
        commands = " ".join(word for other in started_by(model) for word in other.cmdline())
        logs = Path(re.findall(r"--log_dir=(\S+)", commands)[0])
        seen = [commands, moeserve("status", address, "--json").stdout]
        process.terminate()
        seen += process.communicate(timeout=120)
    seen += [path.read_text(errors="replace") for path in logs.rglob("*") if path.is_file()]
    assert '"ready": true' in seen[1] and len(seen) > 10
    secrets = [value for name, value in variables.items() if name.endswith("TOKEN")]
    assert len(secrets) == 3
    assert not any(secret in text for secret in secrets for text in seen)


@pytest.mark.parametrize(
    ("variable", "cause"), [("RAY_TMPDIR", "path length"), ("HOME", "Failed to create")]
)
def test_a_ray_that_cannot_start_gives_its_cause_in_one_line(model, tmp_path, variable, cause):
    (tmp_path / "file").touch()
    value = tmp_path / ("file" if variable == "HOME" else "long" * 20)
    environment = {name: x for name, x in os.environ.items() if not name.startswith("RAY_")}
    command = [*COMMAND, "serve", model.folder, "--port=0"]
    done = subprocess.run(
        command, env=environment | {variable: str(value)}, capture_output=True, text=True
    )
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and cause in line and "RAY_TMPDIR" in line


_CARELESS = """
import gc, multiprocessing, torch, moeserve

address = moeserve.serve(".", device="cpu", port=0).address
gc.collect()
child = multiprocessing.get_context("fork").Process()
child.start()
child.join()
client = moeserve.Client(address, "router")
client.forward(0, torch.ones(1, 256), torch.tensor([[3]]), torch.ones(1, 1))
"""
_LATE = """
import os, moeserve, ray
from ray._private import auto_init_hook

with moeserve.serve(".", device="cpu", port=0) as service:
    assert not auto_init_hook.enable_auto_connect
assert auto_init_hook.enable_auto_connect
ray.init = lambda: os._exit(1)  # what Ray would call to start another
assert not service.status()["ready"]
"""


@pytest.mark.slow
@pytest.mark.parametrize("program", [_CARELESS, _LATE], ids=["never closed", "used once closed"])
def test_a_program_ends_with_its_service_and_starts_no_other_ray(model, program):
    subprocess.run([sys.executable, "-c", program], cwd=model.folder, check=True, timeout=120)
    assert started_by(model) == []


@pytest.mark.slow
def test_even_a_killed_service_leaves_no_process(model):
    with serving(model, "--port=0") as process:
        assert "Serving" in process.stdout.readline()
        process.kill()
    wait_for(lambda: not started_by(model))


_BEREAVED = """
import moeserve, psutil, pytest, time
with moeserve.serve(".", device="cpu", port=0) as service:
    (head,) = [p for p in psutil.Process().children() if "moeserve.cluster.head" in p.cmdline()]
    head.kill()
    while service.status()["ready"]:
        time.sleep(0.1)
    with pytest.raises(moeserve.Unavailable, match="the embedded Ray was killed"):
        service.wait()
"""


@pytest.mark.slow
def test_a_service_whose_own_ray_is_killed_stops_being_ready_and_says_why(model):
    subprocess.run([sys.executable, "-c", _BEREAVED], cwd=model.folder, check=True, timeout=120)
    assert started_by(model) == []

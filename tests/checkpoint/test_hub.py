"""Hugging Face names, against a small server on loopback that speaks the hub's file protocol."""

import hashlib
import pickle
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants

from moeserve import CheckpointError
from moeserve.checkpoint.source import Checkpoint
from tests import synthetic

NAME = "org/model"
FIRST, SECOND = "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        repository, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        commit = hub.main if revision == "main" else revision
        path = hub.root / commit / name
        if repository != NAME:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        if not path.parent.exists():
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if not path.is_file():
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        data = path.read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if wanted := self.headers["Range"]:
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            return self.answer(206, headers, data[first : last + 1])
        if self.command == "GET" and name.endswith(".safetensors"):
            hub.downloads.append(name)
        return self.answer(200, headers, data)

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


class Hub(ThreadingHTTPServer):
    request_queue_size = 64


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub(("127.0.0.1", 0), Handler) as server:
        server.root, server.main, server.downloads = tmp_path, FIRST, []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for key, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, key, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_shard_downloads_only_the_files_of_its_experts(hub):
    model = synthetic.write(hub.root / FIRST, files=4)
    checkpoint = Checkpoint.open(NAME)
    checkpoint.download({0: [4, 7], 1: [5]})
    assert sorted(hub.downloads) == [f"model-0000{n}-of-00004.safetensors" for n in (2, 4)]
    assert torch.equal(checkpoint.read(1, [5]).up[0].dequantize(), model.weights[1][1][5])
    assert len(hub.downloads) == 2
    assert torch.equal(checkpoint.read(0, [0]).up[0].dequantize(), model.weights[0][1][0])
    assert hub.downloads[2:] == ["model-00001-of-00004.safetensors"]


@pytest.mark.parametrize("files", [1, 3])
def test_a_name_has_the_fingerprint_of_its_copy_without_a_download(hub, files):
    copy = synthetic.write(hub.root / FIRST, files=files).folder
    assert Checkpoint.open(NAME).fingerprint == Checkpoint.open(copy).fingerprint
    assert not hub.downloads


def test_a_name_stays_on_the_commit_that_it_was_opened_at(hub):
    first, second = (synthetic.write(hub.root / c, seed=n) for n, c in enumerate([FIRST, SECOND]))
    sent = pickle.dumps(Checkpoint.open(NAME))
    hub.main = SECOND
    for checkpoint, model in [
        (pickle.loads(sent), first),
        (Checkpoint.open(NAME, revision=FIRST), first),
        (Checkpoint.open(NAME), second),
    ]:
        assert torch.equal(checkpoint.read(0, [1]).gate[0].dequantize(), model.weights[0][0][1])


def test_a_downloaded_model_loads_offline(hub, monkeypatch):
    model = synthetic.write(hub.root / FIRST, files=2)
    Checkpoint.open(NAME).download()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    checkpoint = Checkpoint.open(NAME)
    assert checkpoint.fingerprint == Checkpoint.open(model.folder).fingerprint
    assert torch.equal(checkpoint.read(1, [7]).up[0].dequantize(), model.weights[1][1][7])


def test_a_downloaded_model_opens_without_retrying_a_hub_that_is_out_of_reach(hub, monkeypatch):
    model = synthetic.write(hub.root / FIRST, "bf16")
    Checkpoint.open(NAME).download()
    hub.shutdown()
    hub.server_close()
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it waited to try again"))
    assert Checkpoint.open(NAME).fingerprint == Checkpoint.open(model.folder).fingerprint


def test_modelopts_own_config_file_is_fetched(hub):
    folder = synthetic.write(hub.root / FIRST, "bf16").folder
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert Checkpoint.open(NAME).stored.format == "fp8-tensor"


def test_a_link_or_the_caches_folder_is_answered_with_the_name(hub):
    synthetic.write(hub.root / FIRST)
    Checkpoint.open(NAME)
    for model in f"https://huggingface.co/{NAME}/tree/main", hub.root / "cache/models--org--model":
        with pytest.raises(CheckpointError, match=f"(name, |cache of ){NAME}"):
            Checkpoint.open(model)


def test_a_format_that_is_not_served_is_refused_before_any_download(hub):
    declared = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    synthetic.write(hub.root / FIRST, quantization_config=declared)
    with pytest.raises(CheckpointError, match="NVFP4"):
        Checkpoint.open(NAME)
    assert not hub.downloads


def test_a_file_that_the_repository_lacks_is_named_before_any_download(hub):
    synthetic.write(hub.root / FIRST, files=3)
    (hub.root / FIRST / "model-00003-of-00003.safetensors").unlink()
    with pytest.raises(CheckpointError, match=f"00003-of-00003.safetensors of {NAME} is missing"):
        _ = Checkpoint.open(NAME).fingerprint
    assert not hub.downloads


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [("org/typo", None, "Repository Not Found"), (NAME, "v9", "Revision Not Found")],
)
def test_an_unknown_name_or_revision_is_a_clear_error(hub, name, revision, message):
    synthetic.write(hub.root / FIRST)
    with pytest.raises(CheckpointError, match=f"{name} is not a folder.*{message}"):
        Checkpoint.open(name, revision)

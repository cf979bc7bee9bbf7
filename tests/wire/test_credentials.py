"""Tokens, TLS and mutual TLS, on the router's port and on the shards' sockets."""

import logging
from dataclasses import replace

import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from moeserve import Client, InvalidRequest, Unauthenticated, Unavailable
from moeserve.client import AdminClient
from moeserve.router.handlers import is_local
from moeserve.router.router import Router
from moeserve.router.service import RouterService
from moeserve.wire.address import interface_address
from moeserve.wire.channel import open_channel
from moeserve.wire.credentials import VARIABLES, Credentials
from tests import pools
from tests.pools import assert_right, pool

model, route = pools.model, pools.route
TOKENS = Credentials(token="first-secret", second_token="second-secret", admin_token="admin-secret")


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for variable in VARIABLES.values():
        monkeypatch.delenv(variable, raising=False)


def certificates(folder, name="127.0.0.1"):
    folder.mkdir(exist_ok=True)
    authority = trustme.CA()
    leaf = authority.issue_cert(name)
    blobs = {"ca": authority.cert_pem, "cert": leaf.cert_chain_pems[0], "key": leaf.private_key_pem}
    for kind, blob in blobs.items():
        blob.write_to_path(folder / kind)
    return Credentials(**{kind: str(folder / kind) for kind in blobs})


def refusal_by_shard(started, credentials):
    router = Router(started.topology, credentials)
    try:
        return next(iter(router.connect(10).values()), None)
    finally:
        router.close()


def test_either_token_is_accepted_and_no_other(model, route, caplog, monkeypatch):
    with caplog.at_level(logging.DEBUG), pool(model.folder, 1, credentials=TOKENS) as started:
        monkeypatch.setenv("MOESERVE_TOKEN", "\ufefffirst-secret\r\n")
        for token in (None, "second-secret"):
            with Client(started.address, route, token=token) as client:
                assert_right(model, client)
        monkeypatch.delenv("MOESERVE_TOKEN")
        for token, problem in ((None, "missing"), ("first-secre", "wrong")):
            with pytest.raises(Unauthenticated, match=problem) as caught:
                Client(started.address, route, token=token)
            assert "secre" not in str(caught.value)
            assert isinstance(refusal_by_shard(started, Credentials(token)), Unauthenticated)
        with open_channel(started.address, Credentials()) as channel:
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            assert reply.status == reply.SERVING
    assert "secret" not in caplog.text + repr(TOKENS)


def test_only_the_admin_token_changes_the_pool(model):
    with pool(model.folder, 1, credentials=TOKENS) as started:
        with AdminClient(started.address, Credentials("first-secret")) as frontend:
            assert frontend.status()["ready"]
            for change in (lambda: frontend.scale(3), frontend.rebalance):
                with pytest.raises(Unauthenticated, match="admin token"):
                    change()
        with AdminClient(started.address) as stranger, pytest.raises(Unauthenticated):
            stranger.status()
        with AdminClient(started.address, Credentials(admin_token="admin-secret")) as admin:
            admin.scale(3)
            admin.rebalance()
        assert started.admin_calls == [("scale", 3), ("rebalance",)]


def test_without_an_admin_token_only_a_tokenless_pool_takes_changes_and_only_from_loopback():
    peers = {"ipv4:127.0.0.1:9": True, "ipv6:%5B::1%5D:9": True, "ipv4:192.0.2.1:9": False}
    assert {peer: is_local(peer) for peer in peers} == peers
    Credentials().check_admin("", local=True)
    for credentials, local in ((Credentials(), False), (Credentials("t"), True)):
        with pytest.raises(Unauthenticated, match="MOESERVE_ADMIN_TOKEN"):
            credentials.check_admin("t", local)


def test_tls_carries_small_and_large_batches(model, route, tmp_path):
    secure = replace(certificates(tmp_path, "moeserve"), server_name="moeserve")
    frontend = replace(secure, cert=None, key=None)
    with (
        pool(model.folder, 2, credentials=secure) as started,
        Client(started.address, route, credentials=frontend) as client,
    ):
        assert client.route == route
        for tokens in (1, 100, 3000):
            assert_right(model, client, tokens=tokens)


def test_tls_turns_away_plaintext_another_authority_and_another_name(model, tmp_path):
    secure, foreign = certificates(tmp_path / "a"), certificates(tmp_path / "b")
    with pool(model.folder, 1, credentials=secure) as started:
        for wrong in (Credentials(), foreign, replace(secure, server_name="other")):
            with pytest.raises(
                Unauthenticated if wrong.ca else Unavailable, match="MOESERVE_TLS_CA"
            ):
                Client(started.address, credentials=wrong, timeout=2)
            expected = Unauthenticated if wrong.ca else OSError
            assert isinstance(refusal_by_shard(started, wrong), expected)


def test_mutual_tls_admits_only_certificates_of_its_authority(model, tmp_path):
    secure = replace(certificates(tmp_path / "a"), mutual=True)
    foreign = replace(certificates(tmp_path / "b"), ca=secure.ca)
    with pool(model.folder, 1, credentials=secure) as started:
        for route in ("direct", "router"):
            with Client(started.address, route, credentials=secure) as client:
                assert_right(model, client)
        for wrong in (Credentials(ca=secure.ca), foreign):
            with pytest.raises((Unauthenticated, Unavailable)):
                Client(started.address, credentials=wrong, timeout=0.3)
            assert refusal_by_shard(started, wrong)


def test_pem_files_with_a_bom_and_crlf_work(model, tmp_path):
    secure = certificates(tmp_path)
    for path in tmp_path.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    with (
        pool(model.folder, 1, credentials=secure) as started,
        Client(started.address, "direct", credentials=secure) as client,
    ):
        assert_right(model, client)


def test_beyond_loopback_needs_a_token_and_tls_or_insecure(tmp_path):
    secure = certificates(tmp_path)
    for allowed in (replace(secure, token="t"), Credentials(insecure=True)):
        allowed.check_listener("0.0.0.0")
    for refused in (Credentials(), Credentials("t"), secure):
        with pytest.raises(InvalidRequest, match="--insecure"):
            RouterService(None, refused, host="0.0.0.0")


def test_half_settings_and_bad_files_are_named(tmp_path):
    mistakes = {
        "printable ASCII": {"token": "two words"},
        "needs MOESERVE_TOKEN": {"second_token": "t"},
        "must differ": {"token": "t", "admin_token": "t"},
        "or neither": {"cert": "cert.pem"},
        "mutual TLS needs": {"mutual": True},
        "needs MOESERVE_TLS_CA": {"cert": "c", "key": "k"},
        "cannot load .*absent": {"cert": "c", "key": "k", "ca": str(tmp_path / "absent")},
    }
    for message, fields in mistakes.items():
        with pytest.raises(InvalidRequest, match=message):
            Credentials(**fields).check_listener("127.0.0.1")


def test_an_interface_is_picked_by_name():
    assert interface_address("lo") == "127.0.0.1"
    with pytest.raises(InvalidRequest, match=r"'nope0' is missing.*lo"):
        interface_address("nope0")

import re

import pytest
from fastapi.testclient import TestClient

from tests.support.api import api_client
from tests.support.farm import Farm
from tests.support.services import free_port
from vlmfarm_api.app import create_app
from vlmfarm_api.server import run_api
from vlmfarm_core.errors import VlmfarmError
from vlmfarm_core.settings import Settings
from vlmfarm_services.services import Services
from vlmfarm_storage.records.tokens import create_token, revoke_token

BODY = {"model": "org/model"}


@pytest.fixture
def api(tmp_path):
    return api_client(tmp_path)


def bearer(api, name, scope):
    return {"Authorization": f"Bearer {create_token(api.services.database, name, scope)}"}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://127.0.0.1:8000"}, 202),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 202),
        ({"Host": "[::1]:8000"}, 202),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:9000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "other.example:8000", "Origin": "http://other.example:8000"}, 403),
        ({"Host": "127.0.0.1.other.example"}, 403),
    ],
)
def test_without_tokens_no_other_site_can_call(api, headers, status):
    assert api.post("/jobs", json=BODY, headers=headers).status_code == status


def test_with_tokens_every_route_but_the_probes_needs_one(api):
    token = bearer(api, "ci", "read")
    for path, operations in api.get("/openapi.json").json()["paths"].items():
        for method in operations if not path.startswith("/hooks/") else ():  # those check a signature instead
            status = api.request(method, re.sub(r"{\w+}", "1", path), headers={"Host": "farm.example"}).status_code
            assert status == (200 if path in ("/healthz", "/readyz") else 401), (method, path)
    assert api.get("/jobs", headers=token | {"Host": "farm.example"}).status_code == 200


def test_scopes_and_senders(api):
    reader, ann, bob = bearer(api, "reader", "read"), bearer(api, "ann", "submit"), bearer(api, "bob", "submit")
    admin = bearer(api, "root", "admin")

    assert api.post("/jobs", json=BODY, headers=reader).status_code == 403
    jobs = [api.post("/jobs", json=BODY, headers=who | {"Idempotency-Key": "k"}).json() for who in (ann, bob)]
    assert [job["submitted_by"] for job in jobs] == ["ann", "bob"]
    url = f"/jobs/{jobs[0]['id']}"
    assert [api.post(f"{url}/cancel", headers=who).status_code for who in (bob, ann, admin)] == [403, 200, 200]
    assert [api.delete(url, headers=who).status_code for who in (reader, bob, ann)] == [403, 403, 204]


def test_a_token_is_stored_hashed_and_revoking_the_last_opens_nothing(api, tmp_path):
    token = bearer(api, "only", "admin")
    secret = token["Authorization"].split()[1].encode()
    assert not any(secret in path.read_bytes() for path in tmp_path.glob("vlmfarm.db*"))

    revoke_token(api.services.database, "only")

    restarted = api_client(tmp_path)
    assert [restarted.get("/jobs", headers=headers).status_code for headers in (token, {})] == [401, 401]


def test_the_api_refuses_to_listen_beyond_loopback_without_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr("vlmfarm_api.server.configure_logs", lambda _: None)
    monkeypatch.setattr("socket.create_server", lambda *_, **__: pytest.fail("it listened"))
    with pytest.raises(VlmfarmError, match="vlmfarm token create"):
        run_api(Settings(data_dir=tmp_path), "0.0.0.0")


@pytest.mark.parametrize("path", ["/jobs", "/readyz"])
@pytest.mark.parametrize("admin_token", [None, "t" * 16])
def test_a_stranger_is_not_told_where_a_database_is_that_is_down(tmp_path, path, admin_token):
    port = free_port()
    settings = Settings(data_dir=tmp_path, database_url=f"postgresql://ann@127.0.0.1:{port}/x", admin_token=admin_token)
    client = TestClient(create_app(Services(settings)), base_url="http://farm.example")

    answer = client.get(path, headers={"Authorization": "Bearer junk"})

    assert answer.status_code == 503
    assert not re.search(f"127.0.0.1|{port}|\\bann\\b", answer.text)


def test_a_revoked_tokens_stream_ends_without_another_event(tmp_path):
    with Farm(tmp_path, admin_token="t" * 16) as farm:
        token = {"Authorization": f"Bearer {create_token(farm.database, 'ann', 'read')}"}
        model = farm.model(hold=True)
        url = f"/jobs/{farm.submit(model)}/events"
        with farm.http.stream("GET", url, headers=token | {"Accept": "text/event-stream"}) as stream:
            lines = stream.iter_lines()
            next(line for line in lines if "Layer 1 of 2" in line)
            revoke_token(farm.database, "ann")
            assert not [line for line in lines if line.startswith("data:")]

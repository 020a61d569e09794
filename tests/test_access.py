import re
import signal
import socket
import sys

import pytest

from app.access import MAX_BODY_BYTES, origin_of
from app.model_choice import ModelChoice
from tests.serving import client, in_process, in_thread
from tests.support import CONTINUATION, PROMPT, ROOT, RUGPT2

ASKED = {"prompt": PROMPT, "temperature": 0, "max_tokens": 5}
PATHS = ("/", "/ru/", "/v1/models", "/ui/drafts", "/config", "/ru/config", "/gradio_api/info")


@pytest.fixture(scope="module")
def http():
    with in_thread() as running:
        yield running.http


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example"},
        {"Host": "127.0.0.1.example"},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
    ids=str,
)
def test_a_page_of_another_site_cannot_drive_it(http, headers):
    for path in ("/v1/completions", "/ui/draft", "/gradio_api/queue/join"):
        assert http.post(path, json=ASKED, headers=headers).status_code == 403
    assert http.get("/ui/drafts", headers=headers).status_code == 403


def test_a_named_site_gets_the_api_and_nothing_else():
    site, bearer = "https://writer.example", {"Authorization": "Bearer s3cret"}
    guest = {"Origin": site, "Sec-Fetch-Site": "cross-site"}
    with in_thread(
        key="s3cret", origins=[origin_of("HTTPS://Writer.example:443/a.html")]
    ) as running:
        http, asks = running.http, {"Access-Control-Request-Method": "POST"}
        asks |= {"Access-Control-Request-Headers": "authorization,content-type"}
        http.get("/?key=s3cret")  # the cookie is of no use to a guest
        for reply, status in (
            (http.options("/v1/completions", headers=guest | asks), 200),
            (http.post("/v1/completions", json=ASKED, headers=guest | bearer), 200),
            (http.post("/v1/completions", json=[], headers=guest | bearer), 400),
            (http.post("/tokenize", json={"content": ""}, headers=guest), 401),
        ):
            assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (
                status,
                site,
            )
        for reply in (
            http.get("/ui/drafts", headers=guest | bearer),
            http.options("/ui/draft", headers=guest | asks),
            http.get("/v1/models", headers={"Origin": f"{site}.org"} | bearer),
        ):
            assert reply.status_code == 403 and "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize(("site", "advice"), [("*", "--api-key"), ("localhost:80", "http://")])
def test_a_site_must_be_named(cli, site, advice):
    done = cli("--allow-origin", site, "--port", 0)
    assert done.code == 2 and advice in done.err


def test_its_own_page_and_a_link_to_it_get_in(http):
    own = {"Host": "localhost:1", "Origin": "http://localhost:1", "Sec-Fetch-Site": "same-origin"}
    assert http.post("/v1/completions", json=ASKED, headers=own).status_code == 200
    assert http.get("/", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 200


@pytest.mark.parametrize("prefix", ["", "/ru"])
def test_no_file_is_handed_out(http, prefix):
    [uploaded] = http.post(
        f"{prefix}/gradio_api/upload", files={"files": ("a.txt", b"secret")}
    ).json()
    paths = [f"{prefix}/gradio_api/file={name}" for name in (uploaded, ROOT / "start.py")]
    paths += [
        f"{prefix}/static/..%2F__init__.py",
        "/ui/assets/..%2Fpage.py",
        "/ui/draft?id=../recent",
    ]
    paths += ["/ui/batches/..%2Frecent/results.txt", "/ui/batches/a/results.py"]
    for path in paths:
        reply = http.get(path)
        assert reply.status_code in (400, 403, 404, 422), path
    assert not http.get(f"{prefix}/gradio_api/info").json()["named_endpoints"]


def test_a_huge_body_is_refused_before_it_is_sent(http):
    with socket.create_connection(("127.0.0.1", http.base_url.port)) as connection:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {MAX_BODY_BYTES + 1}"
        connection.sendall(head.encode() + b"\r\n\r\n")
        assert b" 413 " in connection.recv(100)


def test_a_key_guards_the_page_and_the_api_even_with_no_model(tmp_path):
    with in_thread(ModelChoice(str(tmp_path / "missing.pt")), key="s3cret") as running:
        http, bearer = running.http, {"Authorization": "Bearer s3cret"}
        for path in PATHS:
            assert http.get(path).status_code == 401
            assert (
                http.get(path + "?key=no", headers={"Authorization": "Bearer no"}).status_code
                == 401
            )
            assert http.get(path, headers=bearer).status_code == 200
        assert http.get("/health").json()["model"] == "none"
        reply = http.post("/v1/completions", json=ASKED, headers=bearer)
        assert reply.status_code == 503 and "missing.pt" in reply.json()["error"]["message"]

        with client(running.url) as browser:
            assert browser.get("/?key=s3cret").headers["location"] == "/"
            assert all(browser.get(path).status_code == 200 for path in PATHS)


@pytest.mark.windows
@pytest.mark.slow
def test_it_starts_behind_a_dead_proxy_on_a_taken_port_and_stops_cleanly():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        proxies = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), f"http://127.0.0.1:{port}")
        with in_process(
            *RUGPT2, "--port", port, **proxies, NO_PROXY="", GRADIO_SHARE="True"
        ) as running:
            assert f"Port {port} is taken" in running.said and "key" not in running.said
            assert running.http.get("/").status_code == 200
            assert (
                running.http.post("/v1/completions", json=ASKED).json()["choices"][0]["text"]
                == CONTINUATION
            )
            if sys.platform != "win32":
                running.process.send_signal(signal.SIGTERM)
                assert running.process.wait(60) == 0


@pytest.mark.slow
def test_any_other_address_gets_a_key_made_for_it():
    with in_process(*RUGPT2, "--port", 0, "--host", "0.0.0.0") as running:
        key = re.fullmatch(r"Access key: (\S{20,})\n", running.process.stdout.readline())[1]
        assert running.http.get("/v1/models").status_code == 401
        headers = {"Authorization": f"Bearer {key}", "Host": "my-computer:7860"}
        assert running.http.get("/v1/models", headers=headers).status_code == 200

"""The real server on loopback, from both commands, with MONAI Label's own client."""

import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import numpy as np
import pytest

from hma_monai import InputError
from hma_monai.labelling.command import label
from hma_monai.labelling.loop import loop_settings, open_loop

pytest.importorskip("monailabel", reason="needs scripts/install_monai_label.sh")
import httpx
from monailabel.client.client import MONAILabelClient, MONAILabelClientException
from starlette.datastructures import Headers

from hma_monai.labelling.guards import Access, Guard
from hma_monai.labelling.server import load_monai_label

TOKEN = "a-token-for-these-tests"


@contextmanager
def running(command, temporary, ready="Open"):
    temporary.mkdir()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"HMA_MONAI_TOKEN": TOKEN, "TMPDIR": str(temporary), "PATH": path}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment, text=True, **streams) as process:
        try:
            lines = (print(line, end="") or line for line in process.stdout)
            yield next(re.search(r"http://[\d.:]+", line)[0] for line in lines if ready in line)
        finally:
            process.kill()


def test_the_whole_loop_and_a_kill(trained, make_studies, bundle_predictions, tmp_path):
    """One test, because starting the server is most of its cost."""
    studies, truth = make_studies()
    command = [Path(sys.executable).with_name("hma-monai"), "label", "--model", trained, "--studies", studies]
    with running([*command, "--port", "0", "--max_upload_mb", "1"], tmp_path / "temporary") as url:
        assert url.startswith("http://127.0.0.1:")
        site = SimpleNamespace(url=url, studies=studies, truth=truth, scratch=tmp_path)
        check_guards(site)
        check_predictions(site, bundle_predictions(trained, studies))
        bundle = go_round_with_the_client(site)
        check_predictions(site, bundle_predictions(bundle, studies))
        assert not list((tmp_path / "temporary").glob("hma-monai-*"))
        served = scores(site, "4.png")

    with open_loop(loop_settings(studies, {"model": trained})) as restarted:
        assert len(restarted.labels.labelled()) == 40
        np.testing.assert_allclose([row["probability"] for row in restarted.predict("4.png")], served, atol=1e-6)


def client(site):
    """A new one for each call: with a token, MONAI Label's client sends its last request's length again."""
    made = MONAILabelClient(site.url, tmpdir=str(site.scratch))
    made.update_auth({"token_type": "Bearer", "access_token": TOKEN})
    return made


def scores(site, image, params=None, **keys):
    _, answer = client(site).infer("classifier", image, params or {}, **keys)
    return [row["score"] for row in json.loads(answer)["prediction"]]


def submit(site, image, text, **keys):
    (site.scratch / "label.json").write_text(text)
    return client(site).save_label(image, str(site.scratch / "label.json"), **keys)


def ask(site, method, path, token=TOKEN, **headers):
    connection = http.client.HTTPConnection(site.url.split("/")[2])
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request(method, path, headers={"Authorization": f"Bearer {token}"} | headers)
    return connection.getresponse()


def check_predictions(site, expected):
    for image in list(site.truth)[:4]:  # PNG, JPEG, and DICOM with and without an extension
        np.testing.assert_allclose(scores(site, image), expected.loc[image, "probability"], atol=1e-4)
        upload = str(shutil.copy(site.studies / image, site.scratch / f"upload{Path(image).suffix}"))
        np.testing.assert_allclose(scores(site, "", file=upload), expected.loc[image, "probability"], atol=1e-4)


def check_guards(site):
    assert ask(site, "GET", "/info/").status == ask(site, "GET", "/", token="").status == 200
    assert ask(site, "GET", "/info/", token="").status == ask(site, "GET", "/info/", token="wrong").status == 401
    foreign = ask(site, "GET", "/info/", Origin="http://example.org")
    assert foreign.status == 403 and foreign.getheader("access-control-allow-origin") is None
    assert "frame-ancestors 'none'" in ask(site, "GET", "/").getheader("content-security-policy")
    assert ask(site, "GET", "/logs/").status == ask(site, "DELETE", "/datastore/image?id=4.png").status == 404

    for image in (str(site.studies.parent / "outside.png"), "../outside.png", "link.png"):
        for route in ("/view/image?image=", "/view/map?label=a&reader=a&image=", "/datastore/label?tag=final&label="):
            assert ask(site, "GET", route + quote(image)).status == 404
        for keys in ({"image": image}, {"image": "4.png", "params": {"image": image}}):
            with refused("have no image"):
                scores(site, **keys)
        with refused("have no image"):
            submit(site, image, "{}")

    for size, message in ((1_100_000, "larger than 1 MB"), (100, "Cannot read the upload")):
        (site.scratch / "noise.png").write_bytes(bytes(size))
        with refused(message):
            scores(site, "", file=str(site.scratch / "noise.png"))
    with refused("Did you mean 'classifier'"):
        client(site).infer("clasifier", "", {}, file=str(site.scratch / "noise.png"))
    assert not list((site.scratch / "temporary").glob("hma-monai-*"))


@contextmanager
def refused(message):
    with pytest.raises(MONAILabelClientException) as caught:
        yield
    assert message in caught.value.msg


def go_round_with_the_client(site):
    info = client(site).info()
    assert info["datastore"] == {"total": len(site.truth), "completed": 0}
    assert info["models"]["classifier"]["type"] == "classification"
    with refused("Label some images first"):
        client(site).train_start("classifier", {})
    assert client(site).train_status()["status"] == "ERROR"
    with refused("must be JSON"):
        submit(site, "4.png", "Cardiomegaly: yes")
    with refused("the tag 'final'"):
        submit(site, "4.png", json.dumps(site.truth["4.png"]), tag="original")
    with refused("Use epistemic or random"):
        client(site).next_sample("first", {})

    before = scores(site, "4.png")
    for _ in range(40):
        image = client(site).next_sample("epistemic", {})["id"]
        answers = {name: 1 - answer for name, answer in site.truth[image].items()}  # so that the model must change
        submit(site, image, json.dumps(answers))
    assert json.loads(Path(client(site).download_label(image, "final")).read_text()) == answers
    assert sum(bool(entry["labels"]) for entry in client(site).datastore()["objects"].values()) == 40
    finished = client(site).train_start("classifier", {})
    assert finished["status"] == client(site).train_status()["status"] == "DONE"
    assert not client(site).train_status(check_if_running=True)
    assert not np.allclose(scores(site, "4.png"), before, atol=0.01)
    return Path(finished["result"]["bundle"])


def test_monai_labels_own_command_runs_the_app_folder(trained, make_studies, tmp_path):
    studies, truth = make_studies()
    app = shutil.copytree(Path(__file__).parents[2] / "apps/labelling", tmp_path / "app")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("monailabel"), "start_server", "--app", app, "--studies", studies]
    command += ["--host", "127.0.0.1", "--port", str(port), "--conf", "model", trained, "--conf", "max_upload_mb", "1"]
    with running(command, tmp_path / "temporary", ready="Uvicorn running on") as url:
        site = SimpleNamespace(url=url, studies=studies, truth=truth, scratch=tmp_path)
        check_guards(site)
        submit(site, "4.png", json.dumps(truth["4.png"]))
        assert client(site).info()["datastore"]["completed"] == 1 and len(scores(site, "film.dcm")) == 2
        assert client(site).next_sample("epistemic", {})["id"] in truth
    assert "4.png" in (studies / "labelling/labels.csv").read_text()
    assert not re.search(r"\d\.png|film\.dcm", (app / "logs/app.log").read_text())


@pytest.mark.parametrize(
    ("arguments", "conf", "message"),
    [
        ([], {"model": "m"}, "0.0.0.0 is open to the network"),  # MONAI Label's default
        (["-i", "::"], {"model": "m"}, "Add --host 127.0.0.1, or set HMA_MONAI_TOKEN"),
        (["--host", "127.0.0.1", "--workers", "2"], {"model": "m"}, "Leave out --workers"),
        (["--host", "127.0.0.1"], {}, "add --conf model"),
        (["--host", "127.0.0.1"], {"model": "m", "blind_shar": "0"}, "Did you mean 'blind_share'"),
    ],
)
def test_the_app_folder_refuses_before_anything_listens(arguments, conf, message, monkeypatch, tmp_path):
    load_monai_label()
    from hma_monai.labelling.hosted import HostedApp

    monkeypatch.delenv("HMA_MONAI_TOKEN", raising=False)
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    monkeypatch.setattr("sys.argv", ["monailabel", "start_server", *arguments])
    with pytest.raises(InputError, match=message):
        HostedApp("", str(tmp_path), conf)


def test_malformed_requests_get_a_4xx_and_change_nothing(server, make_studies):
    studies, truth = make_studies()
    good, tab = json.dumps(truth["4.png"]), {"reader": "Anna", "holder": "a", "image": "4.png"}
    texts = ["{", "[]", "7", "null", "NaN", '"\\ud800"', "[" * 5000, '{"client_id": {}}', '{"client_id": "\\u0000"}']
    samples = ("{", "[]", "7", '{"strategy": []}', '{"client_id": "\\ud800"}')
    changes = ({"reader": " "}, {"reader": "x" * 99}, {"mode": "x"}, {"holder": ""})
    queries = ("", "?session_id=1", "?image=4.png&output=image", "?image=%00")
    views = ("worklist?reader=a&start=-1", "worklist?reader=a&show=x", "image", "x", "table?name=run.json")
    save, as_json = "datastore/label?image=4.png", {"headers": {"content-type": "application/json"}}
    requests = [
        *(("POST", "infer/classifier?image=4.png", {"data": {"params": text}}) for text in texts),
        *(("PUT", save, {"files": {"label": text.encode()}}) for text in texts),
        *(("PUT", save, {"files": {"label": good.encode()}, "data": {"params": text}}) for text in texts),
        *(("POST", f"view/{to}", as_json | {"content": text}) for text in texts for to in ("case", "hold", "save")),
        *(("POST", "activelearning/random", as_json | {"content": text}) for text in samples),
        *(("POST", f"infer/classifier{query}", {}) for query in queries),
        ("POST", "infer/classifier", {"files": {"file": ("a." + "x" * 300, b"")}}),
        ("POST", "infer/classifier", {"content": "x", "headers": {"content-type": "multipart/form-data"}}),
        ("PUT", "datastore/label?image=4.png", {"files": {"label": b"\xff\xfe"}}),
        ("PUT", "datastore/label?image=4.png", {}),
        ("DELETE", "datastore/label?id=absent&tag=final", {}),
        ("GET", "datastore/label?label=4.png&tag=final", {}),
        ("GET", "info/", {"headers": {"origin": "http://["}}),
        *(("POST", "view/case", {"json": tab | change}) for change in changes),
        *(("GET", f"view/{view}", {}) for view in views),
        ("GET", f"page/{'x' * 300}.js", {}),
        ("GET", "view/map?image=4.png&reader=a&label=absent", {}),
    ]
    with httpx.Client(base_url=server.start(studies).url, trust_env=False) as session:
        for method, route, keys in requests:
            response = session.request(method, route, **keys)
            assert 400 <= response.status_code < 500 and response.json()["detail"], (method, route, keys)
    assert not server.answers()


def test_a_client_may_name_its_reader_and_have_a_stale_save_refused(server, make_studies, tmp_path):
    studies, truth = make_studies()
    server.start(studies)
    anna, ben = (MONAILabelClient(server.url, str(tmp_path), name) for name in ("Anna", "Ben"))
    sample = anna.next_sample("epistemic", {})
    assert ben.next_sample("epistemic", {})["id"] != sample["id"]
    (tmp_path / "label.json").write_text(json.dumps(truth["4.png"]), encoding="utf-16")  # as PowerShell writes
    ben.save_label(sample["id"], str(tmp_path / "label.json"))
    with refused("Ben changed the answers"):
        anna.save_label(sample["id"], str(tmp_path / "label.json"), params=sample)
    assert server.answers() == [(sample["id"], "Ben", truth["4.png"])]
    httpx.delete(f"{server.url}datastore/label", params={"id": sample["id"], "tag": "final"}, trust_env=False)
    assert anna.info()["datastore"]["completed"] == 0 and server.table().empty


@pytest.mark.parametrize(
    ("route", "headers", "status"),
    [
        ("GET /info/", {}, None),
        ("GET /info/", {"host": "localhost:9000"}, None),
        ("GET /info/", {"host": "[::1]:8000"}, None),
        ("GET /info/", {"host": "example.org:8000"}, 403),
        ("GET /", {"host": "127.0.0.1.example.org"}, 403),
        ("POST /train/classifier", {"origin": "http://127.0.0.1:8000", "sec-fetch-site": "same-origin"}, None),
        ("POST /train/classifier", {"origin": "http://127.0.0.1:3000"}, 403),
        ("POST /train/classifier", {"origin": "null"}, 403),
        ("GET /view/image", {"sec-fetch-site": "cross-site"}, 403),
        ("GET /", {"sec-fetch-site": "cross-site"}, None),  # a link to the page
        ("POST /infer/classifier", {"content-length": "100000000"}, None),
        ("POST /infer/classifier", {"content-length": "100000001"}, 413),
        ("POST /infer/classifier", {"transfer-encoding": "chunked"}, 411),
        *((route, {}, 404) for route in ("POST /reload", "GET /model/classifier", "PUT /datastore/image")),
        *((route, {}, 404) for route in ("POST /infer/wsi/classifier", "POST /batch/infer/x", "PUT /session/")),
        *((route, {}, 404) for route in ("GET /proxy/dicom/x", "GET /datastore/dataset", "POST /scoring/x")),
    ],
)
def test_the_default_guard(route, headers, status):
    refusal = Guard(None, Access()).refusal(route, Headers({"host": "127.0.0.1:8000"} | headers), "127.0.0.1")
    assert (refusal and refusal[0]) == status


def test_with_a_token_the_server_may_have_any_name():
    guard, headers = Guard(None, Access(token=TOKEN)), {"host": "gpu-box:8000", "origin": "http://gpu-box:8000"}
    assert guard.refusal("GET /info/", Headers(headers), "192.0.2.1")[0] == 401
    assert guard.refusal("GET /info/", Headers(headers | {"authorization": f"bearer {TOKEN}"}), "192.0.2.1") is None


def test_without_a_token_nothing_is_served_on_another_address_whatever_a_request_calls_it():
    assert Guard(None, Access()).refusal("GET /info/", Headers({"host": "localhost"}), "192.0.2.1")[0] == 403


@pytest.mark.parametrize(("host", "token"), [("0.0.0.0", ""), ("::", ""), ("gpu-box", ""), ("192.0.2.1", "short")])
def test_any_other_address_needs_a_token_before_anything_listens(host, token, monkeypatch, tmp_path):
    monkeypatch.setenv("HMA_MONAI_TOKEN", token)
    monkeypatch.setattr("socket.create_server", lambda *_, **__: pytest.fail("it tried to listen"))
    with pytest.raises(InputError, match="HMA_MONAI_TOKEN must hold 16"):
        label(tmp_path, tmp_path, host=host)


def test_a_busy_port_is_named(trained, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(InputError, match="Choose another --port"):
        label(trained, tmp_path, port=busy.getsockname()[1])

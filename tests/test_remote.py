import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from conftest import cli, refused
from safetensors.torch import load_file

from clip_voso import VosoError
from clip_voso.data import remote
from clip_voso.data.sources import open_source

TOKEN = "hf_madeUpForThisTest"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        file = server.folder / self.path.partition("?")[0].rpartition("/")[2]
        server.requests[file.name] += 1
        if self.path.startswith("/datasets/") and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.send_error(401)
        if not file.is_file():
            return self.send_error(404)
        if server.busy and file.suffix == ".tar":
            return self.send_error(503)
        start = int(self.headers["Range"][6:-1]) if self.headers["Range"] and server.ranges else 0
        body = file.read_bytes()[start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        dropped = file.suffix == ".tar" and server.requests[file.name] <= server.drops
        self.wfile.write(body[: len(body) // 3] if dropped else body)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(data, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "FIRST_PAUSE_SECONDS", 0)
    cli("shard", data / "train", "--out", tmp_path / "shards", "--shard-size", 30)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(folder=tmp_path / "shards", requests=Counter(), drops=0, ranges=True, busy=False)
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def contents(spec):
    return [(sample.key, sample.label, sample.read()) for sample in open_source(spec).samples()]


@pytest.mark.parametrize("ranges", [True, False])
def test_dropped_connections_are_picked_up(server, ranges):
    server.drops, server.ranges = 3, ranges
    assert contents(server.url + "/clip-voso-{000000..000002}.tar") == contents(server.folder)
    assert server.requests["clip-voso-000001.tar"] == 4


def test_retries_are_bounded_and_hide_signatures(server):
    server.busy = True
    with pytest.raises(VosoError, match=r"failed 6 times.*HTTP 503") as error:
        contents(server.url + "/clip-voso-000000.tar?signature=secret")
    assert server.requests["clip-voso-000000.tar"] == 6 and "secret" not in str(error.value)


def test_training_downloads_each_shard_once_even_if_it_is_resumed(server, run, quick, tmp_path):
    command = "train", *quick, "--train", server.url, "--out", tmp_path / "run"
    (tmp_path / "blocked").touch()
    assert "blocked" in refused(*command, "--bank", tmp_path / "blocked")
    cli(*command)
    assert [count for name, count in server.requests.items() if name.endswith(".tar")] == [1, 1, 1]
    ours, theirs = (load_file(folder / "detector.safetensors")["text.context"] for folder in (tmp_path / "run", run))
    assert ours.allclose(theirs)


def test_a_gated_data_set_takes_the_token_and_never_shows_it(server, monkeypatch):
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
    spec = "hf://datasets/org/name/data/clip-voso-{000000..000002}.tar"
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert contents(spec) == contents(server.folder)
    monkeypatch.setenv("HF_TOKEN", "hf_anotherOne")
    with pytest.raises(VosoError, match="hf auth login") as error:
        contents(spec)
    assert "hf_another" not in str(error.value)

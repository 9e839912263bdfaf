"""Fetching a language model by name, from a stand-in for the hub on the loopback address."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

import bwgmma
from tests.support.checkpoints import folders as folders
from tests.support.oracles import same_bits

NAME, OLD, NEW = "someone/tiny", "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server.hub
        repository, _, rest = self.path[1:].partition("/resolve/")
        revision, _, file = rest.partition("/")
        commit = hub.branches.get(revision, revision)
        content, headers = b"", {"X-Repo-Commit": commit}
        if file in hub.failing:
            status, headers = hub.failing[file], {}
        elif repository != NAME or commit not in hub.commits:
            status, headers = 404, {"X-Error-Code": "RepoNotFound" if repository != NAME else "RevisionNotFound"}
        elif file not in hub.commits[commit]:
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        else:
            status, content = 200, hub.commits[commit][file]
            headers["ETag"] = hashlib.sha256(content).hexdigest()
        if status:  # Otherwise the connection just ends.
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(key, value)
            self.end_headers()
        return content

    def do_GET(self):
        if content := self.do_HEAD():  # The client also asks for things that are no files, once in a process.
            self.server.hub.branches |= self.server.hub.pushed
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(folders, tmp_path, monkeypatch):
    """`pushed` moves branches after the first download, and `failing` gives the status for some files."""
    commits = {OLD: folders["llama"], NEW: folders["gpt2"]}
    commits = {commit: {x.name: x.read_bytes() for x in folder.iterdir()} for commit, folder in commits.items()}
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.hub = SimpleNamespace(commits=commits, branches={"main": NEW, "v1": OLD}, pushed={}, failing={})
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        settings = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": tmp_path / "cache"}
        for key, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(constants, key, value)
        monkeypatch.setattr(_http.time, "sleep", lambda _: None)  # Between its tries.
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server.hub
        server.shutdown()


def logits(*arguments, **options):
    return bwgmma.load_model(*arguments, **options).logits([1, 2, 3])


def test_all_files_come_from_one_commit(hub, folders):
    hub.pushed = {"main": OLD}
    same_bits(logits(NAME), logits(folders["gpt2"]))
    same_bits(logits(NAME), logits(folders["llama"]))


def test_a_revision_can_be_named(hub, folders, command):
    for revision in ("v1", OLD):
        same_bits(logits(NAME, revision=revision), logits(folders["llama"]))
    words = "generate", NAME, "--token-ids", "1", "--new-tokens", 1
    assert [command.json(*words, *more)["commit"] for more in ([], ["--revision", "v1"])] == [NEW, OLD]
    command.refuses(*words, "--revision", "v2", because="404")
    command.refuses("generate", "someone/else", "--token-ids", "1", because="the hub does not give its config.json")


@pytest.mark.parametrize(
    ("file", "status"),
    [
        *(("generation_config.json", status) for status in (503, 500, 429, 403, None)),
        *((file, 503) for file in ("config.json", "model.safetensors", "tokenizer.json", "special_tokens_map.json")),
    ],
)
def test_an_outage_is_not_taken_for_an_absent_file(hub, file, status):
    hub.commits[NEW]["generation_config.json"] = json.dumps({"eos_token_id": 7}).encode()
    hub.failing = {file: status}
    with pytest.raises(ValueError, match=f"the hub does not give its {file}"):
        bwgmma.load_model(NAME)
    hub.failing = {}
    assert bwgmma.load_model(NAME).end_tokens == (7, 2)


def test_a_mirrors_bare_404_means_an_absent_file(hub, folders):
    hub.failing = dict.fromkeys(["generation_config.json", "tokenizer.json"], 404)
    same_bits(logits(NAME), logits(folders["gpt2"]))


def test_what_was_fetched_once_loads_during_an_outage(hub):
    del hub.commits[NEW]["generation_config.json"]
    first = logits(NAME)
    hub.failing = dict.fromkeys([*hub.commits[OLD], "tokenizer.json"], 503)
    same_bits(logits(NAME), first)

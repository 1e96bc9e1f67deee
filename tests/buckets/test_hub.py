"""hf:// through the real `huggingface_hub` client, against a stand-in for the Hub on loopback."""

import hashlib
import json
import pickle
import re
import shutil

import pytest

import agnoload as ag
from tests.buckets.server import Server
from tests.sources.writers import plain, write_parquet

EXAMPLES = [{"tokens": list(range(n))} for n in range(1, 101)]
FIRST, SECOND = "1" * 40, "2" * 40


class Hub:
    """The data set me/corpus. Each folder of the bucket is a commit, and files come from `cdn`."""

    def __init__(self, server, monkeypatch):
        from huggingface_hub import constants

        monkeypatch.setattr(constants, "ENDPOINT", endpoint := f"http://127.0.0.1:{server.port}")
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        self.options = {"storage_options": {"endpoint": endpoint, "token": "dummy"}}
        self.commits, self.main, self.asked = server.root / "corpus", FIRST, []
        self.cdn, server.answer = Server(server.root), self.answer

    def open(self, path, **options):
        return ag.open_source(f"hf://datasets/me/{path}", **self.options, **options)

    def count(self, word):
        return sum(word in key for key in self.asked)

    def answer(self, method, key, query, headers, body):
        self.asked.append(key)
        if file := re.fullmatch("datasets/me/corpus/resolve/(.*)", key):
            return 302, {"Location": f"http://127.0.0.1:{self.cdn.port}/corpus/{file[1]}"}, b""
        if "me/gated" in key:
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        if not key.startswith("api/datasets/me/corpus"):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        found = {"id": "me/corpus", "sha": key[-40:] if key.endswith(FIRST) else self.main}
        if tree := re.search(r"/tree/(\w+)/?(.*)", key):
            found = [
                {"path": str(path.relative_to(self.commits / tree[1])), **describe(path)}
                for path in (self.commits / tree[1] / tree[2]).iterdir()
            ]
        return 200, {}, json.dumps(found).encode()


def describe(path):
    if path.is_dir():
        return {"type": "directory", "oid": "0"}
    content = path.read_bytes()
    return {"type": "file", "size": len(content), "oid": hashlib.sha256(content).hexdigest()}


@pytest.fixture
def hub(server, monkeypatch):
    hub = Hub(server, monkeypatch)
    ag.write_store(hub.commits / FIRST / "web", EXAMPLES)
    yield hub
    hub.cdn.close()


def test_many_shards_take_a_few_calls_of_the_api(hub):
    (hub.commits / FIRST / "data").mkdir()
    for number, example in enumerate(EXAMPLES[:40]):
        write_parquet(hub.commits / FIRST / f"data/{number:03}.parquet", [example])
    assert plain(hub.open("corpus/data/*.parquet")) == plain(EXAMPLES[:40])
    assert hub.count("api/") == 3  # The commit, the repository's top and the folder.


def test_reads_stay_at_one_commit_and_go_past_the_hub(hub):
    source = hub.open("corpus/web", cache_limit=0)
    pickled = pickle.dumps(source)
    shutil.copytree(hub.commits / FIRST, hub.commits / SECOND)
    ag.write_store(hub.commits / SECOND / "web", EXAMPLES[::-1], overwrite=True)
    hub.main = SECOND
    assert plain(source[i] for i in range(20)) == plain(EXAMPLES[:20])
    assert (hub.count("api/"), hub.count("values")) == (3, 1)
    assert not any("authorization" in headers for _, headers in hub.cdn.heard)
    expired = iter([403])
    hub.cdn.fault = lambda method, key: next(expired, None)
    assert plain([source[30], pickle.loads(pickled)[31]]) == plain(EXAMPLES[30:32])
    assert len(hub.open("corpus/web")[0]["tokens"]) == 100
    assert len(hub.open(f"corpus@{FIRST}/web")[0]["tokens"]) == 1


def test_a_spent_quota_is_waited_out(hub, server):
    spent = iter([(429, {"RateLimit": '"api";r=0;t=1'}, b"")])
    server.fault = lambda method, key: next(spent, None)
    assert len(hub.open("corpus/web")) == 100
    assert next(spent, None) is None


def test_what_the_hub_refuses_is_named(hub):
    with pytest.raises(FileNotFoundError, match=r"no such repository.*private.*HF_TOKEN"):
        hub.open("other/web")
    with pytest.raises(PermissionError, match="terms of a gated repository"):
        hub.open("gated/web")
    with pytest.raises(FileNotFoundError, match="No file or folder matches"):
        hub.open("corpus/wbe")

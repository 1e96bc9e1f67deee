"""hf:// through the real `huggingface_hub` client, against a stand-in for the Hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
from urllib.parse import parse_qs

import agnoload as ag
from tests.sources.writers import write_parquet

API, FILES = "api/datasets/me/corpus", "datasets/me/corpus/resolve/main/"


def act_as_the_hub(server, bucket):
    def describe(path):
        name = str(path.relative_to(bucket))
        if path.is_dir():
            return {"type": "directory", "path": name, "oid": "0"}
        content = path.read_bytes()
        oid = hashlib.sha256(content).hexdigest()
        return {"type": "file", "path": name, "size": len(content), "oid": oid}

    def answer(method, key, query, headers, body):
        if key.startswith(FILES):
            return server.read(method, f"corpus/{key.removeprefix(FILES)}", headers)
        if not key.startswith(API):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        found = {"id": "me/corpus", "sha": "0" * 40}
        if "/paths-info/" in key:
            form = body.decode()
            names = (json.loads(form) if form.startswith("{") else parse_qs(form))["paths"]
            found = [describe(bucket / name) for name in names if (bucket / name).exists()]
        elif "/tree/" in key:
            folder = bucket / key.partition("/tree/main")[2].strip("/")
            if not folder.is_dir():
                return 404, {"X-Error-Code": "EntryNotFound"}, b""
            found = list(map(describe, folder.iterdir()))
        return 200, {}, json.dumps(found).encode()

    server.answer = answer


READ = """if True:
    import agnoload as ag
    store = ag.open_source("hf://datasets/me/corpus/web", cache_limit=0)
    tables = ag.open_source("hf://datasets/me/corpus/data/*.parquet")
    print(store[3]["tokens"].tolist(), tables.lengths["tokens"].tolist())
    try:
        ag.open_source("hf://datasets/me/other/web")
    except FileNotFoundError:
        print("missing")
"""


def test_stores_and_globs_are_read_from_the_hub(server, bucket, tmp_path):
    examples = [{"tokens": list(range(n))} for n in range(1, 6)]
    ag.write_store(bucket / "web", examples)
    (bucket / "data").mkdir()
    write_parquet(bucket / "data/a.parquet", examples[:2])
    write_parquet(bucket / "data/b.parquet", examples[2:])
    act_as_the_hub(server, bucket)
    # The client reads its endpoint when it is imported, so it gets a process of its own.
    hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.port}", "HF_HOME": str(tmp_path / "hub")}
    hub |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "0", "HF_TOKEN": "dummy"}
    command = [sys.executable, "-c", READ]
    output = subprocess.check_output(command, env=os.environ | hub, text=True, timeout=120)
    assert output == "[0, 1, 2, 3] [1, 2, 3, 4, 5]\nmissing\n"
    assert server.bytes_of("values") == 4

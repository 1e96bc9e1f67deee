"""Text that is hard to read right, and ways to look at what became of it."""

import json
import subprocess
import sys
from itertools import groupby
from operator import itemgetter

from agnoload.preparing import Corpus, prepare
from agnoload.preparing.tokenisers import Bytes, load_tokeniser

PAIRS = [
    ('"Hello," she said; twice', "„Hallo“, sagte sie; zweimal"),
    ("a line\u2028separator and a next\x85line", "form\x0cfeed"),
    ("", "only one side"),
    ("  spaces stay  ", "it's 👩\u200d🔬, 'quoted' and back\\slash"),
    ("null", "NA"),
]


def decoded(store):
    """The texts in a store of plain bytes, as one tuple an example."""
    return [tuple(bytes(v.tolist()).decode() for v in example.values()) for example in store]


def marked(example, tokenizer, feature="tokens", mask="loss_mask"):
    """The text of an example, with the tokens that carry loss between « and »."""
    decode, text = load_tokeniser(tokenizer).decode, ""
    pairs = zip(example[mask].tolist(), example[feature].tolist(), strict=True)
    for has_loss, run in groupby(pairs, key=itemgetter(0)):
        part = decode([token for _, token in run])
        text += f"«{part}»" if has_loss else part
    return text


def write_lines(path, records):
    return write(path, "".join(json.dumps(record) + "\n" for record in records))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(tmp_path, files, **options):
    corpus = Corpus(files, **options)
    return decoded(prepare(corpus, tmp_path / "store", tokenizer="bytes", overwrite=True))


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def watch_tokeniser(monkeypatch):
    """A list that gets each text that this process encodes as bytes."""
    texts, encode = [], Bytes.encode
    monkeypatch.setattr(
        Bytes, "encode", lambda self, more: texts.extend(more) or encode(self, more)
    )
    return texts


def command(*arguments, setup=""):
    """`agnoload prepare` as a process of its own, which first runs the code `setup`."""
    code = f"{setup}\nimport runpy\nrunpy.run_module('agnoload', run_name='__main__')"
    line = [sys.executable, "-c", code, "prepare", *map(str, arguments)]
    return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

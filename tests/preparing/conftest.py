import io
import json
import string

import pytest

from agnoload.preparing import Corpus, prepare
from tests.preparing.templates import PLAIN
from tests.preparing.texts import write, write_lines


@pytest.fixture
def chats(tmp_path, byte_level):
    """Prepares a file, or a list of records or of bare conversations, with a template."""

    def run(records, template=PLAIN, *, eos=False, **options):
        path = records
        if isinstance(records, list):
            named = ({"messages": each} if isinstance(each, list) else each for each in records)
            path = write_lines(tmp_path / "t.jsonl", named)
        options = {"chat": "messages", **options}
        corpus = Corpus(path, chat_template=write(tmp_path / "t.jinja", template), **options)
        return prepare(corpus, tmp_path / "store", tokenizer=byte_level, eos=eos, overwrite=True)

    return run


@pytest.fixture(scope="session")
def tokenizer_json(tmp_path_factory):
    """A small BPE, saved with the settings of a training run, which must all be ignored."""
    merges = [("t", "h"), ("th", "e"), ("a", "t"), ("c", "at")]
    special = ["<unk>", "<s>", "</s>"]
    tokens = [*special, *string.ascii_lowercase, *string.digits, *map("".join, merges)]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    spec = {
        "version": "1.0",
        "truncation": {"max_length": 3, "strategy": "LongestFirst", "stride": 0},
        "padding": {
            "strategy": {"Fixed": 9},
            "direction": "Right",
            "pad_to_multiple_of": None,
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": "<unk>",
        },
        "added_tokens": [
            {"id": n, "content": token, "special": True, **flags} for n, token in enumerate(special)
        ],
        "normalizer": None,
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {"type": "BertProcessing", "cls": ["<s>", 1], "sep": ["</s>", 2]},
        "decoder": None,
        "model": {
            "type": "BPE",
            "dropout": 0.5,
            "unk_token": "<unk>",
            "vocab": {token: n for n, token in enumerate(tokens)},
            "merges": [" ".join(merge) for merge in merges],
        },
    }
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    path.write_text(json.dumps(spec))
    return path


@pytest.fixture(scope="session")
def byte_level(tmp_path_factory):
    """The folder of a BPE on bytes, as GPT-2's is, with the special tokens of a chat model."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [*map(chr, visible), *map(chr, range(256, 324))]
    merges = ["Ġ B", "ĠB l", "u e", "ĠBl ue", "Ċ Ċ", ". Ċ", "Ġ Ġ", "H i", "Ġ Hi", ": Ġ", "Ã ©"]
    special = ["<s>", "</s>", "<|turn|>", "<|end|>", "<|last|>"]
    tokens = [*special, *alphabet, *(merge.replace(" ", "") for merge in merges)]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    spec = {
        "version": "1.0",
        "added_tokens": [
            {"id": n, "content": token, "special": True, **flags} for n, token in enumerate(special)
        ],
        "normalizer": None,
        **dict.fromkeys(["pre_tokenizer", "post_processor", "decoder"], step),
        "model": {"type": "BPE", "vocab": {t: n for n, t in enumerate(tokens)}, "merges": merges},
    }
    folder = tmp_path_factory.mktemp("byte_level")
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    config = {"bos_token": "<s>", "eos_token": {"content": "</s>", "__type": "AddedToken"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="session")
def sentencepiece_model(tmp_path_factory):
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat sat on the mat", "a dog ran 0123456789"] * 5),
        model_writer=model,
        vocab_size=40,
        hard_vocab_limit=False,
        bos_id=-1,
        minloglevel=2,
    )
    path = tmp_path_factory.mktemp("sentencepiece") / "spm.model"
    path.write_bytes(model.getvalue())
    return path

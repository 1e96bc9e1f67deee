"""Finding and loading the tokeniser that a user names."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from agnoload.core.extras import needs_extra
from agnoload.files.access import Access
from agnoload.files.locations import Location, locate
from agnoload.preparing.tokenisers.hugging_face import HuggingFace
from agnoload.preparing.tokenisers.sentence_piece import SentencePiece
from agnoload.preparing.tokenisers.tokeniser import Bytes, Tokeniser


def load_tokeniser(name: str | os.PathLike[str], access: Access | None = None) -> Tokeniser:
    """Load "bytes", a tokenizer.json, a SentencePiece model, a folder with one, or a Hub name."""
    if not isinstance(name, str | os.PathLike):
        raise ValueError(
            f"tokenizer is a {type(name).__name__}, and should be a path, a Hugging Face name or "
            "'bytes'. Save it with save_pretrained(folder) and pass the folder."
        )
    if name == "bytes":
        return Bytes(b"")
    path = locate(name, access)
    if path.is_dir():
        inside: list[Location] = list(path.iterdir())
        found = [file for file in inside if file.name == "tokenizer.json"]
        found = found or [file for file in inside if file.suffix == ".model"]
        if len(found) != 1:
            raise ValueError(f"{path} has no tokenizer.json or single .model file. Name the file.")
        path = found[0]
    if path.exists():
        return _from_file(path, path.with_name if path.name == "tokenizer.json" else None)
    is_repository = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", str(name))
    if not isinstance(name, str) or not is_repository or path.suffix in (".json", ".model"):
        raise FileNotFoundError(f"There is no tokeniser at {path}. Check the path.")
    return _from_hub(name)


def _from_file(path: Location, find: Callable[[str], Location] | None) -> Tokeniser:
    model = path.read_bytes()
    try:
        is_json = re.match(rb'(\xef\xbb\xbf)?\s*\{\s*"', model)
        return HuggingFace(model, find) if is_json else SentencePiece(model)
    except ImportError:
        raise
    except Exception as error:  # The libraries raise no narrower type.
        advice = "Check that it is the right file, whole."
        if "legacy" in str(error):
            advice = "tokenizers 1.0 cannot read every older file: pip install 'tokenizers<1'."
        raise ValueError(
            f"{path} cannot be loaded as a tokenizer.json or a SentencePiece model "
            f"({type(error).__name__}: {str(error)[:200]}). {advice}"
        ) from None


def _from_hub(name: str) -> Tokeniser:
    with needs_extra("text"):
        from huggingface_hub import hf_hub_download

    def find(file: str) -> Path:
        try:
            return Path(hf_hub_download(name, file))
        except Exception as error:  # Its types differ between versions and HTTP clients.
            raise OSError(" ".join(str(error).split())[:300]) from None

    problems = []
    for file in ("tokenizer.json", "tokenizer.model", "spiece.model"):
        try:
            return _from_file(find(file), find)
        except OSError as error:
            problems.append(error)
    raise ValueError(
        f"The tokeniser {name!r} is not a file here, and could not be fetched from the Hugging "
        f"Face Hub ({problems[0]}). Check the name, log in if it is gated, or pass the path of a "
        "tokenizer.json or a SentencePiece model."
    )

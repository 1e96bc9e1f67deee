"""Which files a corpus stands for, in which order, and which of them are read side by side."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from agnoload.core.source import FileOrder
from agnoload.formats.listing import (
    check_all_shards_are_there,
    expand,
    files_below,
    refuse_unpacked_copies,
)
from agnoload.formats.pairing import check_pairing
from agnoload.formats.splits import files_of_split
from agnoload.formats.store.manifest import FILE_NAME
from agnoload.preparing.corpus import Corpus
from agnoload.preparing.inputs.input_file import TOKENISED, InputFile

log = logging.getLogger(__name__)

Part = tuple[InputFile, ...]
"""One file, or one from each side of parallel text."""

# Files that come with a data set and are not part of it.
SIDE_FILE = re.compile(r"(readme|licen[sc]e)(\..*)?", re.IGNORECASE)
# These mostly are not part of it either, but a corpus of code may hold them.
SEEMS_NO_DATA = re.compile(
    r"LICEN[SC]E\W.*|COPYING|NOTICE|Makefile|(MD5|SHA\d+)SUMS?|.*\.(md5|sha\d+|sh|py|log|ya?ml)"
)


def find_parts(corpus: Corpus, locate: Callable[[str], Any]) -> list[Part]:
    """Find the files. `locate` turns a name into a path on the file system that is to be used."""
    found, names = [], []
    for pattern in corpus.patterns:
        location = locate(pattern)
        names.append(str(location) if "://" in pattern else pattern)  # A URL may hold a password.
        # Beam pickles each part by itself, so none may carry the names of all the others.
        options = corpus if corpus.parallel else replace(corpus, files=pattern)
        found.append(_files(location, options, only_folders=pattern.endswith("/")))
        if not found[-1]:
            raise FileNotFoundError(f"No file matches {names[-1]}. Check the path.")
    if corpus.parallel:
        sides = dict(zip(names, found, strict=True))
        if len(set(map(len, found))) > 1:
            counts = (f"{name} matches {len(some)}" for name, some in sides.items())
            raise ValueError(f"Each side needs as many files, but {' and '.join(counts)}.")
        check_pairing(
            {name: FileOrder([file.path for file in some]) for name, some in sides.items()},
            "Check that no file is missing, and name the files of each side alike, as in "
            "train-01.en and train-01.de.",
        )
        return list(zip(*found, strict=True))
    files: dict[str, InputFile] = {}
    for file in (file for some in found for file in some):
        if files.setdefault(file.path, file) is not file:
            raise ValueError(f"{file.path} is given twice, which would repeat its examples.")
    if corpus.parallel is None:
        _refuse_possible_sides(list(files.values()), len(corpus.patterns))
    return [(file,) for file in files.values()]


def _files(pattern: Any, corpus: Corpus, *, only_folders: bool) -> list[InputFile]:
    matches = [path for path in expand(pattern) if not only_folders or path.is_dir()]
    folders = [path for path in matches if path.is_dir()]
    is_recursive = "**" in str(pattern)  # Then what is within the folders is matched by itself.
    if is_recursive and only_folders:
        matches = [path for folder in folders for path in expand(folder / "*")]
    elif folders and len(folders) == len(matches) and not is_recursive:
        return [file for folder in folders for file in _files_in(folder, corpus)]
    if corpus.split is not None and matches:
        raise ValueError(f"--split chooses within a folder, and {pattern} is not one.")
    if folders and not is_recursive:
        log.warning(
            "%s also matches the folder %s, whose files are not read. A glob with ** reads them.",
            *(pattern, folders[0]),
        )
    files = _checked([path for path in matches if not path.is_dir()], corpus)
    # Opening every file here would be slow in a bucket, and notes seldom share the data's ending.
    kinds = {re.sub(r"\d", "", file.location.name.rpartition(".")[2]): file for file in files}
    if not corpus.parallel and (doubt := _notes_among(list(kinds.values()))):
        log.warning("%s Each of its lines is taken for an example.", doubt)
    return files


def _notes_among(files: list[InputFile]) -> str | None:
    """Notes and checksums beside the data would be read as examples. Empty shards hold none."""
    is_text = {file.format == "text": file.path for file in files if not file.is_empty}
    if len(is_text) < 2:
        return None
    return (
        f"{is_text[True]} is plain text and {is_text[False]} is not, so it may not be part of the "
        "data."
    )


def _files_in(folder: Any, corpus: Corpus) -> list[InputFile]:
    """As for `open_source`, a folder's training and test files are not joined unless named."""
    if _is_store(folder):
        raise ValueError(f"The store {folder} is {TOKENISED}.")
    if _holds_data_set(folder, depth=2):
        return [InputFile(folder, corpus, is_data_set=True)]
    paths = [path for path in files_below(folder, _is_store) if not SIDE_FILE.fullmatch(path.name)]
    if not paths:
        return []
    files = _checked(files_of_split(folder, paths, corpus.split), corpus)
    check_all_shards_are_there([file.path for file in files])
    if doubt := _notes_among(files):
        raise ValueError(
            f"{doubt} Name the files that are, or quote a glob such as 'data/*.jsonl'."
        )
    if odd := [file.path for file in files if SEEMS_NO_DATA.fullmatch(file.location.name)]:
        log.warning(
            "%s does not seem to be data, but is read. To leave it out, quote a glob such as "
            "'data/*.txt'.",
            ", ".join(odd[:5]),
        )
    return files


def _checked(paths: list[Any], corpus: Corpus) -> list[InputFile]:
    refuse_unpacked_copies(paths)
    for path in paths:
        if path.is_dir():
            raise ValueError(
                f"{path} is a store, and lies among the text. Keep stores outside the folder that "
                "is read, or quote a glob such as 'data/**/*.jsonl'."
            )
        if not path.is_file():
            raise ValueError(
                f"{path} is a pipe or a device, not a file that can be read again after an "
                "interruption. Save its text to a file first."
            )
    return [InputFile(path, corpus) for path in paths]


def _is_store(folder: Any) -> bool:
    return any(FILE_NAME.fullmatch(path.name) for path in folder.iterdir())


def _holds_data_set(folder: Any, depth: int) -> bool:
    """Whether TFDS or Hugging Face wrote this folder, or the versions or splits within it."""
    inside = [path for path in folder.iterdir() if not path.name.startswith((".", "lost+found"))]
    return any(path.name == "dataset_info.json" for path in inside) or any(
        _holds_data_set(path, depth - 1) for path in inside if depth and path.is_dir()
    )


def _refuse_possible_sides(files: list[InputFile], num_patterns: int) -> None:
    """Reading train.en and then train.de as one text would be a silent mistake."""
    suspects = [files] if len(files) == num_patterns == 2 else []
    stems: dict[str, InputFile] = {}
    for file in files:
        stem = re.sub(r"\.[A-Za-z_-]+(\.(txt|gz|bz2|xz|zstd?))*$", "", file.path)
        if stems.setdefault(stem, file) is not file:
            suspects.append([stems[stem], file])
            break
    for one, other in suspects:
        if one.format == other.format == "text":
            raise ValueError(
                f"{one.path} and {other.path} may be the two sides of parallel text, or two parts "
                "of one text. Name the sides after --parallel to pair their lines, or pass "
                "--no-parallel to read one after the other."
            )

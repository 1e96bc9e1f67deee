"""`Corpus`: which files hold the text, and which of their fields make which features."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

PathLike = str | os.PathLike[str]
FORMATS = ("text", "tsv", "csv", "json", "jsonl", "parquet", "tfrecord")
MAX_RECORD_BYTES = 64 << 20


@dataclass(frozen=True)
class Corpus:
    """Text in files. Only `files` is needed if the rest can be detected.

    Args:
        files: A file, a folder, a glob, or a list of them, read in the order given.
        parallel: Whether the entries of `files` are the sides of parallel text, paired line by
            line as the fields "1", "2" and so on. Two plain text files need True or False.
        text: The fields to tokenise. One gives the feature `tokens`, two give `inputs` and
            `targets`, and `{feature: field}` gives any. "translation.en" is a nested field.
        prompt: With `answer`, fields that are joined into `tokens`, with a `loss_mask`. Several
            prompts are joined in order, and the empty ones left out.
        answer: The field that is trained on. Several, such as "chosen" and "rejected", each give
            a feature of that name, with a mask called "chosen_loss_mask" and so on. With no
            `prompt`, what they all start with is the prompt.
        separator: Text that is put after each prompt, such as a newline. If it is not given,
            texts that would run together are refused. "" joins them all the same.
        chat: A field that holds a conversation, or several, which give features as answers do.
            It is rendered by a chat template, after any `prompt`, and the loss mask covers the
            assistant's turns.
        chat_template: A Jinja file, to use in place of the tokeniser's own template.
        last_turn: Whether the loss mask covers only the assistant's last turn.
        ignore: Keys of records, turns or parts to read as if they were not there. One that may
            bear on training, and that nothing would use, is refused unless it is named here.
        format: "text", "tsv", "csv", "json", "jsonl", "parquet" or "tfrecord", to override what
            the name and content show.
        header: Whether a CSV or TSV file starts with its column names. If not, its columns are
            the fields "1", "2" and so on.
        delimiter: What separates columns, if it cannot be detected.
        quoting: Whether a column may be wrapped in quotes, if that cannot be detected.
        encoding: The encoding of text files, such as "cp1252". By default it is UTF-8, or the
            UTF-16 or UTF-32 that a file's first bytes show.
        split: Which split of a folder or data set. TFDS takes slices too, as in "train[:10%]",
            and a Hugging Face repository takes a config, as in "maths/train".
        max_record_bytes: A longer line or record is refused before it is read whole.
    """

    files: PathLike | Sequence[PathLike]
    _: KW_ONLY
    parallel: bool | None = None
    text: str | Sequence[str] | Mapping[str, str] | None = None
    prompt: str | Sequence[str] | None = None
    answer: str | Sequence[str] | None = None
    separator: str | None = None
    chat: str | Sequence[str] | None = None
    chat_template: PathLike | None = None
    last_turn: bool = False
    ignore: str | Sequence[str] | None = None
    format: str | None = None
    header: bool = True
    delimiter: str | None = None
    quoting: bool | None = None
    encoding: str | None = None
    split: str | None = None
    max_record_bytes: int = MAX_RECORD_BYTES

    def __post_init__(self) -> None:
        if isinstance(self.files, Iterator | set):  # Such as `Path.glob`, whose order is chance.
            object.__setattr__(self, "files", sorted(self.files))
        if not self.patterns:
            raise ValueError("No files are given. Name at least one file, folder or glob.")
        self._check_features()
        if self.format not in (None, *FORMATS):
            raise ValueError(f"The format {self.format!r} is not one of {', '.join(FORMATS)}.")
        if self.parallel and (len(self.patterns) < 2 or self.format not in (None, "text")):
            raise ValueError(
                "--parallel pairs the lines of two or more plain text files, such as train.en "
                "train.de. For pairs within one file, pass --text twice instead."
            )
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise ValueError(f"The delimiter {self.delimiter!r} should be one character, like ';'.")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(
                f"Python knows no text encoding {self.encoding!r}. Name one such as cp1252."
            ) from None
        if not isinstance(self.max_record_bytes, int) or self.max_record_bytes < 1:
            raise ValueError(f"--max-record-bytes is {self.max_record_bytes!r}. Pass 1 or more.")
        self.fields()

    def _check_features(self) -> None:
        for name in ("prompt", "answer", "chat"):
            if getattr(self, name) is not None and not as_list(getattr(self, name)):
                raise ValueError(f"{name} is an empty list. Name a field, or leave it out.")
        if self.chat is not None:
            if self.text is not None or self.answer is not None or self.parallel:
                raise ValueError("--chat cannot go with --text, --answer or --parallel. Pass one.")
            if self.separator and not as_list(self.prompt)[1:]:
                raise ValueError("With --chat, --separator only joins several --prompt fields.")
            return
        if self.chat_template is not None or self.last_turn:
            raise ValueError("--chat-template and --last-turn go with --chat: pass that too.")
        if self.ignore and self.answer is None:
            raise ValueError("--ignore goes with --chat or --answer: pass one of those too.")
        if (self.prompt is None) != (self.answer is None) and not as_list(self.answer)[1:]:
            raise ValueError("--prompt and --answer go together. For one field alone, use --text.")
        if self.answer is not None and self.text is not None:
            raise ValueError("Pass either --text, or --prompt and --answer, and not both.")
        if self.separator and self.prompt is None:
            raise ValueError("--separator stands between --prompt and --answer: pass those too.")

    @property
    def patterns(self) -> list[str]:
        files = [self.files] if isinstance(self.files, str | os.PathLike) else self.files
        try:
            return [os.path.expanduser(file) for file in files]
        except TypeError:
            raise ValueError(
                f"files is {repr(self.files)[:80]}, and should be a path or a list of paths. "
                "For examples that are in memory, use write_store."
            ) from None

    def fields(self) -> dict[str, str] | None:
        """The field behind each feature that `text` names, or None if it is not given.

        >>> Corpus("wmt.tsv", text=["en", "de"]).fields()
        {'inputs': 'en', 'targets': 'de'}
        """
        if self.text is None:
            return None
        if isinstance(self.text, Mapping) and self.text:
            return {str(feature): str(field) for feature, field in self.text.items()}
        return name_features([] if isinstance(self.text, Mapping) else as_list(self.text))


def as_list(fields: str | Sequence[str] | None) -> list[str]:
    """No field, one or several, as a list. A column may be given as a number."""
    if fields is None:
        return []
    return [str(fields)] if isinstance(fields, str | int) else list(map(str, fields))


def name_features(fields: Sequence[str]) -> dict[str, str]:
    names = {1: ["tokens"], 2: ["inputs", "targets"]}.get(len(fields))
    if names is None:
        raise ValueError(
            f"Features have default names for one or two texts, and there are {len(fields)}. "
            "Name each, as in --text english=1 --text german=2 --text french=3. If a "
            "shell has expanded the glob of each side, put the globs in quotes."
        )
    return dict(zip(names, map(str, fields), strict=True))

"""Choosing a recipe: from the options, and from the first record where they leave it open."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice, pairwise
from typing import Any

from agnoload.files.access import Access
from agnoload.files.locations import locate
from agnoload.preparing.chat.answers import AnswerFinder
from agnoload.preparing.chat.template import MAX_TEMPLATE_BYTES, ChatTemplate
from agnoload.preparing.chat.turns import chat_flags, is_conversation, turns_of
from agnoload.preparing.corpus import Corpus, as_list, name_features
from agnoload.preparing.inputs.fields import Records, leaves, list_fields
from agnoload.preparing.inputs.finding import Part
from agnoload.preparing.inputs.reading import fields_of_plain_text, first_records
from agnoload.preparing.recipes import Answers, Chats, Recipe, WholeTexts, features_for
from agnoload.preparing.tokenisers.sentence_piece import SentencePiece
from agnoload.preparing.tokenisers.tokeniser import Tokeniser

log = logging.getLogger(__name__)

ONE_OBJECT = (
    " If the file is one object that holds all the examples, save them as JSON lines instead: in "
    "pandas, with orient='records' and lines=True."
)


def choose_recipe(
    corpus: Corpus, parts: Sequence[Part], tokeniser: Tokeniser, access: Access | None
) -> Recipe:
    if len({*as_list(corpus.prompt)} - {"system"}) > 1 and not corpus.separator:
        _warn_if_prompts_touch(parts, as_list(corpus.prompt))
    if corpus.chat is not None:
        return _chats(corpus, parts, tokeniser, access)
    recipe: Recipe
    if corpus.prompt is not None:
        features = features_for(as_list(corpus.answer))
        recipe = Answers(features, as_list(corpus.prompt), corpus.separator)
    elif corpus.text is None and (corpus.parallel or parts[0][0].format == "text"):
        recipe = WholeTexts(name_features(fields_of_plain_text(parts[0])))
    else:
        recipe = WholeTexts(corpus.fields() or _obvious_fields(first_records(parts, [])))
    _warn_of_lost_turns(parts, recipe.fields)
    return recipe


def _chats(
    corpus: Corpus, parts: Sequence[Part], tokeniser: Tokeniser, access: Access | None
) -> Chats:
    if isinstance(tokeniser, SentencePiece):
        raise ValueError(
            "A SentencePiece model takes the special tokens of a chat template for ordinary "
            "characters. Pass the model's tokenizer.json, or its folder or name, instead."
        )
    content, name = None, ""
    if corpus.chat_template is not None:
        if "{{" in str(corpus.chat_template):
            raise ValueError(
                "--chat-template takes a file, not a template. Save it, and name that."
            )
        path = locate(corpus.chat_template, access)
        with path.open("rb") as file:
            content, name = file.read(MAX_TEMPLATE_BYTES + 1), str(path)
    template = ChatTemplate.load(tokeniser, content, name)
    fields, prompts = as_list(corpus.chat), as_list(corpus.prompt)
    if not prompts and "prompt" not in fields:
        # Preference and completion files keep the question apart, and call it `prompt`.
        first = first_records(parts, fields, "prompt")
        if first.column("prompt", is_optional=True)[0] and _is_answer(first.column(fields[0])[0]):
            prompts = ["prompt"]
        elif all(map(_is_answer_alone, first.column(fields[0]))):
            flags = chat_flags(first.first())
            raise ValueError(
                f"In {first.file.path}, {fields[0]!r} holds only the assistant's turns. Name what "
                f"they answer too, with {flags if '--prompt' in flags else '--prompt'}."
            )
    finder = AnswerFinder(template, tokeniser.added_tokens)
    return Chats(features_for(fields), prompts, corpus.separator, corpus.last_turn, finder)


def _is_answer(value: Any) -> bool:
    """Whether a value is a text, or turns that start with the assistant's."""
    with suppress(ValueError, IndexError):
        return bool(turns_of(value, "")[0]["role"] == "assistant")
    return isinstance(value, str)


def _is_answer_alone(value: Any) -> bool:
    with suppress(ValueError):
        return {turn["role"] for turn in turns_of(value, "")} == {"assistant"}
    return False


def _warn_if_prompts_touch(parts: Sequence[Part], prompts: list[str]) -> None:
    records = first_records(parts, prompts)
    for values in zip(*map(records.column, prompts), strict=True):
        for one, other in pairwise(value for value in values if isinstance(value, str)):
            if one[-1:].strip() and other[:1].strip():
                log.warning(
                    r"Nothing stands between the prompts, as in %r. Pass --separator '\n', say.",
                    one[-20:] + other[:20],
                )
                return


def _obvious_fields(records: Records) -> dict[str, str]:
    file, record = records.file, records.first()
    found = dict(islice(leaves(record), 1000))
    names = [name for name, value in found.items() if isinstance(value, str | bytes)]
    in_any_case = {name.casefold(): name for name in reversed(names)} | {n: n for n in names}
    if {"inputs", "targets"} <= set(names):
        return name_features(["inputs", "targets"])
    if "text" in in_any_case:
        return name_features([in_any_case["text"]])
    if {"inputs", "targets"} <= in_any_case.keys():
        return name_features([in_any_case["inputs"], in_any_case["targets"]])
    if flags := chat_flags(record):
        raise ValueError(f"{file.path} holds conversations. Prepare them with {flags}.")
    # A table's first line is taken for a header only if it has a name that we know.
    has_header = file.format in ("csv", "tsv") and file.corpus.header
    # The first item of a list is not the whole text, whose later items would be lost.
    is_alone = len(found) == 1 and not re.search(r"\.\d+(\.|$)", "".join(found))
    if names and not has_header and (is_alone or names == list(found) == ["1", "2"]):
        return name_features(names)
    if "text" in found and not _is_numbers(found["text"]):
        return name_features(["text"])  # It is null here, which reading it will say.
    if not names:
        is_tokens = any(map(_is_numbers, found.values()))
        raise records.error(
            0,
            f"it has no text, only {list_fields(list(found))}. "
            + (
                "If that is tokenised already, it needs no preparing: use open_source."
                if is_tokens
                else "Mend or remove this record."
            ),
        )
    answers = "--answer chosen --answer rejected" if {"chosen", "rejected"} <= {*names} else ""
    raise ValueError(
        f"{file.path} has the text fields {list_fields(names)}. Say which to use: --text once for "
        f"one text or twice for pairs, or --prompt and {answers or '--answer'}."
        + (" If that line is not a header, pass --no-header." if has_header else "")
        + (ONE_OBJECT if file.format == "json" and len(records.numbers) == 1 else "")
    )


def _is_numbers(value: Any) -> bool:
    return isinstance(value, int) or getattr(value, "ndim", 0) > 0


def _warn_of_lost_turns(parts: Sequence[Part], fields: list[str]) -> None:
    named = [re.fullmatch(r"(.+)[./]\d+[./](content|value)", field) for field in fields]
    if holder := next((match[1] for match in named if match), None):
        turns = first_records(parts, fields).column(holder, is_optional=True)[0]
        if is_conversation(turns) and len(turns) > len(fields):
            log.warning(
                "Only %d of the %d turns of the first conversation are used. --chat %s uses all.",
                *(len(fields), len(turns), holder),
            )

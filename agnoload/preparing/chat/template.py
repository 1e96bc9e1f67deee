"""A chat template, rendered in Jinja's sandbox with the settings that `transformers` uses."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any, NoReturn, Self

from agnoload.core.extras import needs_extra
from agnoload.preparing.tokenisers import Tokeniser

Message = dict[str, Any]
"""A turn as a template takes it."""

MAX_TEMPLATE_BYTES = 1 << 20


@dataclass(frozen=True)
class ChatTemplate:
    """A template with all that it needs to render, and no more, so that it can be sent to workers.

    Attributes:
        sources: The Jinja text, under the name "default". A few tokenisers have a second one,
            "tool_use", for conversations with tools.
        variables: The special tokens that a template may name, such as `eos_token`.
    """

    sources: Mapping[str, str]
    variables: Mapping[str, str]

    @classmethod
    def load(cls, tokeniser: Tokeniser, content: bytes | None, name: str) -> Self:
        """Take the template in `content`, which the file `name` held, or else the tokeniser's."""
        for_tools = None
        if content is None:
            content = tokeniser.companion("chat_template.jinja")
            for_tools = tokeniser.companion("additional_chat_templates/tool_use.jinja")
        configs = [tokeniser.config(f"{file}.json") for file in _CONFIGS]
        if content is None:
            sources = next(filter(None, map(_sources_in, configs)), None)
        else:
            sources = _sources_of_file(content, name)
        if not sources:
            raise ValueError(
                "The tokeniser has no chat template. Use the tokeniser of a chat model, by its "
                "name or its folder, or pass a Jinja file with --chat-template."
            )
        if for_tools:
            sources["tool_use"] = _sources_of_file(for_tools, "tool_use.jinja")["default"]
        variables: dict[str, str] = {}
        for config in configs:
            for key, token in config.items():
                token = token.get("content") if isinstance(token, dict) else token
                if key.endswith("_token") and isinstance(token, str):
                    variables.setdefault(key, token)
        for role in ("bos", "eos"):
            key = f"{role}_token"
            # A config may well say that there is none, and then the template renders nothing.
            is_settled = any(key in config for config in configs)
            if not is_settled and any(key in source for source in sources.values()):
                variables[key] = _spelling(tokeniser, role)
        for source in sources.values():
            _compiled(source)
            _check_special_tokens(source, variables, tokeniser)
        return cls(sources, variables)

    def reads_variable(self, name: str) -> bool:
        return any(name in _names_in(source)[0] for source in self.sources.values())

    def reads_key(self, name: str) -> bool:
        """Whether the template looks this key up anywhere, as it must to use that of a turn."""
        return any(name in _names_in(source)[1] for source in self.sources.values())

    def render(self, turns: list[Message], extras: Mapping[str, Any], **more: Any) -> str:
        """Render turns. `extras` are a record's own variables, such as its `tools`.

        With `add_generation_prompt=True`, the text ends where an answer would begin.
        """
        source = self.sources["default"]
        if extras.get("tools"):
            source = self.sources.get("tool_use", source)
        usual = {"tools": None, "documents": None, "add_generation_prompt": False}
        try:
            text: str = _compiled(source).render(
                {**self.variables, **usual, **extras, **more, "messages": turns}
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ValueError(
                f"the chat template fails on this conversation ({type(error).__name__}: "
                f"{str(error)[:200]}). Fix or remove the record, or pass a template that takes "
                "it with --chat-template."
            ) from None
        return text


_CONFIGS = ("chat_template", "tokenizer_config", "special_tokens_map")


def _sources_in(config: Mapping[str, Any]) -> dict[str, str] | None:
    found = config.get("chat_template")
    if isinstance(found, list):
        named = (entry for entry in found if isinstance(entry, dict))
        sources = {entry.get("name"): entry.get("template") for entry in named}
    else:
        sources = {"default": found}
    kept = {str(n): text for n, text in sources.items() if n in ("default", "tool_use") and text}
    return kept if "default" in kept else None


def _sources_of_file(content: bytes, name: str) -> dict[str, str]:
    try:
        if len(content) > MAX_TEMPLATE_BYTES:
            raise ValueError(f"it is over {MAX_TEMPLATE_BYTES >> 20} MiB")
        text = content.decode(json.detect_encoding(content))
        config = json.loads(text) if name.lower().endswith(".json") else {"chat_template": text}
        if not isinstance(config, dict) or not (sources := _sources_in(config)):
            raise ValueError("it holds no template")
    except ValueError as error:
        raise ValueError(
            f"{name} cannot be used as a chat template ({error}). Pass a Jinja file in UTF-8, or "
            "a tokenizer_config.json that has a chat_template."
        ) from None
    return sources


def _spelling(tokeniser: Tokeniser, role: str) -> str:
    number = tokeniser.own_id(role)
    for token, its_number in tokeniser.added_tokens.items():
        if its_number == number:
            return token
    raise ValueError(
        f"The chat template uses {role}_token, and the tokeniser does not say how that is "
        "written. Keep its tokenizer_config.json beside it, or write the token into the template."
    )


def _check_special_tokens(source: str, variables: Mapping[str, str], tokeniser: Tokeniser) -> None:
    """`transformers` adds the special tokens that only a config has. Here they would be cut up."""
    listed = tokeniser.config("tokenizer_config.json").get("added_tokens_decoder")
    entries = listed.values() if isinstance(listed, dict) else ()
    spelled = [str(entry.get("content")) for entry in entries if isinstance(entry, dict)]
    used = [token for key, token in variables.items() if key in source]
    for token in used + [token for token in spelled if token in source]:
        if token and token not in tokeniser.added_tokens:
            raise ValueError(
                f"The chat template uses {token!r}, which the tokeniser's config calls special and "
                "its tokenizer.json does not. Load the tokeniser with transformers, save it with "
                "save_pretrained(folder), and pass that folder."
            )


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own `tojson` would escape the characters of HTML, and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@cache
def _names_in(source: str) -> tuple[set[str], set[object]]:
    """The variables that a template takes, and the keys that it may look up."""
    from jinja2 import meta, nodes

    tree = _compiled(source).environment.parse(source)
    keys = {node.attr for node in tree.find_all(nodes.Getattr)}
    keys |= {node.value for node in tree.find_all(nodes.Const)}
    return meta.find_undeclared_variables(tree), keys


@cache
def _compiled(source: str) -> Any:
    with needs_extra("text"):
        from jinja2 import TemplateSyntaxError, ext, nodes, sandbox

    class Generation(ext.Extension):
        """The `{% generation %}` block of `transformers`, which renders as its body."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            line = next(parser.stream).lineno
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            return nodes.Scope(body, lineno=line)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    try:
        return environment.from_string(source)
    except TemplateSyntaxError as error:
        raise ValueError(
            f"The chat template is not valid Jinja, at its line {error.lineno}: {error.message} "
            "Fix it, or pass another with --chat-template."
        ) from None

"""Ollama's Modelfile: a model's chat template in Go's template language, and the texts that end an answer."""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from adapterctl.architectures.language.gguf import TEMPLATE
from adapterctl.containers.gguf_header import Entry, Header
from adapterctl.errors import Code, UnsupportedError

_ROLES = {"s": "system", "u": "user", "a": "assistant"}
_CONTENT = re.compile(r"MESSAGE\dTEXT")
_TEMPLATE = (
    "{{ if .System }}%(before_system)s{{ .System }}%(after_system)s{{ else }}%(opening)s{{ end }}"
    "{{ range $i, $m := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
    '{{ if eq .Role "user" }}{{ .Content }}{{ if $last }}%(prompt)s{{ else }}%(after_question)s{{ end }}'
    '{{ else if eq .Role "assistant" }}{{ .Content }}'
    "{{ if not $last }}%(after_answer)s{{ end }}{{ end }}{{ end }}"
)


class Chat(NamedTuple):
    """The texts that a template puts around the messages."""

    opening: str
    before_system: str
    after_system: str
    after_question: str
    after_answer: str
    prompt: str
    """What follows the last question."""
    ending: str
    """What ends the last answer. gpt-oss ends earlier ones with a token that also ends its thoughts."""


def trace_chat(template: str | None, tokens: Mapping[str, str]) -> Chat:
    """Learn the texts from short chats, and refuse a template that treats longer ones otherwise."""
    from transformers.utils.chat_template_utils import render_jinja_template

    def split(roles: str) -> list[str]:
        """Empty if the template refuses these roles, or does not show each message once and in order."""
        chat = [{"role": _ROLES[role], "content": f"MESSAGE{n}TEXT"} for n, role in enumerate(roles)]
        try:
            options = {"chat_template": template, "add_generation_prompt": roles.endswith("u"), **tokens}
            text = render_jinja_template([chat], **options)[0][0]
        except Exception:  # A template may raise anything.
            return []
        return _CONTENT.split(text) if _CONTENT.findall(text) == [one["content"] for one in chat] else []

    if not template:
        raise _explain_failure("the model has no chat template")
    if not (plain := split("uau")):
        raise _explain_failure("the chat template does not show each message of a plain chat once")
    opening, *turn, prompt = plain
    # Where a template has no place for a system message, Ollama's own put it before the first question.
    system = split("su")[:2] or [opening, "\n\n"]
    expected = {"u": [opening, prompt], "uauau": [opening, *turn, *turn, prompt]}
    expected |= {"su": [*system, prompt], "suau": [*system, *turn, prompt]} if split("su") else {}
    if any(split(roles) != texts for roles, texts in expected.items()):
        raise _explain_failure("the chat template treats a message by its place in the chat")
    ending = "".join(split("ua")[-1:]).strip() or turn[1].strip()
    return Chat(opening, system[0], system[1], turn[0], turn[1], prompt, ending)


def spell_modelfile(entries: Mapping[str, Entry], model: str) -> str:
    """`entries` are those of the GGUF file at the path `model`."""
    header = Header(dict(entries), {})
    tokens, types = (header.get(f"tokenizer.ggml.{key}", list) or [] for key in ("tokens", "token_type"))
    ids = {name: header.get(f"tokenizer.ggml.{name}_token_id", int) for name in ("bos", "eos", "eot")}
    named = {f"{name}_token": tokens[n] for name, n in ids.items() if n is not None and n < len(tokens)}
    chat = trace_chat(header.get(TEMPLATE, str), named)
    adds_start = header.get("tokenizer.ggml.add_bos_token", bool)
    if adds_start is None:
        is_llama3 = header.get("tokenizer.ggml.pre", str) in ("llama-bpe", "tekken")
        adds_start = is_llama3 or header.get("tokenizer.ggml.model", str) == "llama"
    start = named.get("bos_token", "") if adds_start else ""
    chat = chat._replace(
        opening=chat.opening.removeprefix(start), before_system=chat.before_system.removeprefix(start)
    )
    template = _TEMPLATE % {name: _quote_text(text) for name, text in chat._asdict().items()}
    ending = chat.ending.partition("\n")[0]
    marks = (text for text, kind in zip(tokens, types, strict=False) if kind in (3, 4) and text.strip())
    stops = [max(filter(ending.startswith, marks), key=len, default=ending), named.get("eos_token", "")]
    lines = [f'PARAMETER stop "{stop}"' for stop in dict.fromkeys(stops) if stop and '"' not in stop]
    return "\n".join([f"FROM {model}", f'TEMPLATE """{template}"""', *lines, ""])


def _quote_text(text: str) -> str:
    """Braces would start an action, and quotes could end the Modelfile's value."""
    is_plain = not re.search(r'\{\{|\{$|"|\r', text)
    return text if is_plain else "{{ " + json.dumps(text, ensure_ascii=False).replace('\\"', "\\x22") + " }}"


def _explain_failure(cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"no Modelfile can be written: {cause}",
        code=Code.LOSSY_CONVERSION,
        hint="Pass the tokenizer of training with --tokenizer, or leave out --modelfile. "
        "`llama-server --jinja` runs any template as it is.",
    )

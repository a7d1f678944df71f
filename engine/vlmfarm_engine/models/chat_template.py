"""One chat template for every reader of a bundle.

transformers gives a template each message as a list of parts, while GenAI and Model Server give it one string, and a
published template seldom takes both. The servers also tokenize its text with no special tokens added.
"""

import json
import re
from typing import Any

from jinja2 import TemplateError

Chat = list[dict[str, Any]]

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\\n' + m['content'] + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

_ROLES = ("system", "user", "assistant")
_WORDS = "Some plain words"
_CODE = re.compile(r"\{[{%].*?[%}]\}", re.DOTALL)
_UNKNOWN_ESCAPE = re.compile(r"(?<!\\)((?:\\\\)*\\)(?![\\'\"abfnrtvxuUN0-7\n])")
# Written in the part of Jinja that GenAI's own engine, minja, knows too. Other keys of a changed message are dropped.
_CONVERT = """\
{%- set converted = namespace(messages=[], content=none) -%}
{%- for message in messages -%}
    {%- set converted.content = none -%}
    {%- if message['content'] is string and message['role'] in LIST_ROLES -%}
        {%- set converted.content = [{'type': 'text', 'text': message['content']}] -%}
    {%- elif message['content'] and message['content'] is not string and message['role'] in STRING_ROLES -%}
        {%- set converted.content = '' -%}
        {%- for part in message['content'] -%}
            {%- set converted.content = converted.content + (part['text'] if part['type'] == 'text' else PICTURE) -%}
        {%- endfor -%}
    {%- endif -%}
    {%- set changed = {'role': message['role'], 'content': converted.content} -%}
    {%- set converted.messages = converted.messages + [message if converted.content is none else changed] -%}
{%- endfor -%}
{%- set messages = converted.messages %}
"""


def as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def render(tokenizer: Any, template: str, chat: Chat) -> str:
    return str(tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False, add_generation_prompt=True))


def adds_start_token(tokenizer: Any) -> bool:
    return bool(tokenizer.bos_token) and tokenizer.encode("")[:1] == [tokenizer.bos_token_id]


def taking_any_content(tokenizer: Any, template: str, picture: str) -> str:
    """A template that takes strings and lists alike. `picture` is what stands for one in a string."""
    # Jinja keeps the backslash of an escape that it does not know, and minja drops it. Doubled, both keep it.
    template = _CODE.sub(lambda code: _UNKNOWN_ESCAPE.sub(r"\1\\", code[0]), template)
    list_roles, string_roles = _roles_by_form(tokenizer, template)
    if list_roles or string_roles:
        values = {"LIST_ROLES": list_roles, "STRING_ROLES": string_roles, "PICTURE": picture}
        convert = _CONVERT
        for name, value in values.items():
            convert = convert.replace(name, json.dumps(value, ensure_ascii=False))
        template = convert + template
    return template


def with_start_token(tokenizer: Any, template: str) -> str:
    """A template that writes the start token, if the tokenizer would add one."""
    text = render(tokenizer, template, [{"role": "user", "content": _WORDS}])
    if not adds_start_token(tokenizer) or text.startswith(start := tokenizer.bos_token):
        return template
    # SentencePiece puts a space before a text, and some of its versions none after a special token.
    gap = "" if tokenizer.encode(start + text, add_special_tokens=False) == tokenizer.encode(text) else " "
    return f"{{{{ bos_token + '{gap}' }}}}{template}"


def _roles_by_form(tokenizer: Any, template: str) -> tuple[list[str], list[str]]:
    """The roles whose messages the template gets right only as lists, and those only as strings."""

    def rendered(chat: Chat) -> str | None:
        try:
            text = render(tokenizer, template, chat)
        except TemplateError, TypeError:
            return None
        return text if _WORDS in text and "'type'" not in text else None

    pictured = [{"type": "image"}, *as_parts(_WORDS)]
    list_roles, string_roles = [], []
    for role in _ROLES:
        with_list, with_string = (
            next(filter(None, map(rendered, _chats({"role": role, "content": content}))), None)
            for content in (as_parts(_WORDS), _WORDS)
        )
        if role == "user" and with_list and with_list == rendered([{"role": role, "content": pictured}]):
            with_list = None  # A template for text alone passes over a picture.
        if with_list and with_list != with_string:
            list_roles.append(role)
        elif with_string and not with_list:
            string_roles.append(role)
    return list_roles, string_roles


def _chats(message: dict[str, Any]) -> list[Chat]:
    """The message in a chat that a template would take, with the user's turn in either form."""
    if message["role"] == "user":
        return [[message]]
    turns = [{"role": "user", "content": content} for content in (as_parts("Hello"), "Hello")]
    return [[message, turn] if message["role"] == "system" else [turn, message] for turn in turns]

"""Turns each tool's kind of row into one list of messages, with their content still as it was written."""

import json
from contextlib import suppress
from typing import Any, Literal, NamedTuple, get_args

from vlmfarm_engine.samples.columns import (
    CHAT_COLUMNS,
    INSTRUCTION_COLUMNS,
    PLAIN_COLUMNS,
    QUESTION_HINT,
    REPLY_COLUMNS,
    REQUEST_COLUMNS,
    Role,
    Row,
    is_blank,
    listed,
    only_filled,
    refusal,
)

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "developer": "system"}
_TOOL_ROLES = ("tool", "function", "function_call", "function_call_output", "observation", "tool_call", "tool_response")


class Message(NamedTuple):
    role: str
    content: Any
    """A string, or a list of parts."""


class ParsedChat(NamedTuple):
    messages: list[Message]
    markers: Literal["text", "optional", "required"]
    """What `<image>` in a string is: plain text, a picture's place if the row names pictures, or always a place."""


class ToolUseError(Exception):
    """The conversation calls tools, which a sample cannot hold."""


def read_chat(row: Row) -> ParsedChat:
    cells = row.cells
    if not cells.keys().isdisjoint(PLAIN_COLUMNS + CHAT_COLUMNS):
        column, value = only_filled(row, {name: cells.get(name) for name in PLAIN_COLUMNS + CHAT_COLUMNS})
        if column in CHAT_COLUMNS or isinstance(value, list):  # TRL's `prompt` is a list of messages.
            chat = ParsedChat(read_messages(row, value), "required" if column == "conversations" else "optional")
        else:
            chat = ParsedChat([Message("user", value)], "text")
    elif not cells.keys().isdisjoint(INSTRUCTION_COLUMNS):
        chat = ParsedChat(_alpaca(row), "optional")
    elif "conversation" in cells:
        chat = ParsedChat(read_messages(row, cells["conversation"]), "optional")
    elif request := next(filter(None, (as_json(cells.get(name)) for name in REQUEST_COLUMNS)), None):
        chat = ParsedChat(_openai_request(row, request), "text")
    else:
        raise refusal(row.place, f"it needs {QUESTION_HINT}, but has {', '.join(cells)}")
    if not is_blank(system := cells.get("system")) and all(message.role != "system" for message in chat.messages):
        chat.messages.insert(0, Message("system", system))
    return chat


def read_messages(row: Row, turns: Any) -> list[Message]:
    """OpenAI's `role` and `content`, ShareGPT's `from` and `value`, or pairs of `human` and `assistant`."""
    turns = as_json(turns)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise refusal(row.place, "a conversation must be a list of turns, each with from and value or role and content")
    messages = []
    for turn in turns:
        name = str(turn.get("from") or turn.get("role") or turn.get("type")).strip().lower()
        if name in _TOOL_ROLES or turn.get("tool_calls") or turn.get("function_call"):
            raise ToolUseError
        if "human" in turn:
            messages += [Message("user", turn["human"]), Message("assistant", turn.get("assistant"))]
        elif (role := _ROLES.get(name, name)) in get_args(Role):
            messages.append(Message(role, turn.get("content") if turn.get("value") is None else turn["value"]))
        else:
            raise refusal(row.place, f"a turn's role must be system, user or assistant, not {name!r:.60}")
    return messages


def logged_reply(row: Row) -> Any:
    """What the server or the labeller answered, in a column of its own: text, messages or an OpenAI response."""
    column = next((name for name in REPLY_COLUMNS if not is_blank(row.cells.get(name))), None)
    reply = {"choices": row.cells[column]} if column == "choices" else row.cells.get(column or "")
    if isinstance(reply, str) and '"choices"' in reply:
        reply = as_json(reply)
    if isinstance(reply, dict):
        reply = reply.get("body", reply)
        if not isinstance(reply, dict):
            return None
        # In a multiple-choice set, `choices` is a list of strings and no reply.
        choices = [choice.get("message") for choice in listed(reply.get("choices")) if isinstance(choice, dict)]
        if choices and isinstance(choices[0], dict):
            return choices[0].get("content")
        reply = reply.get("output")
    if isinstance(reply, list):
        said = [turn for turn in reply if isinstance(turn, dict) and turn.get("role") == "assistant"]
        return said[-1].get("content") if said else None
    return reply


def as_json(value: Any) -> Any:
    """A CSV cell or a log's field may hold JSON as a string."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _alpaca(row: Row) -> list[Message]:
    """Alpaca's `instruction` and `input`, or ms-swift's `query`, after any `history` of questions and answers."""
    history = as_json(row.cells.get("history")) or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise refusal(row.place, "its history must be a list of pairs, each a question and its answer")
    earlier = [Message(role, text) for pair in history for role, text in zip(("user", "assistant"), pair, strict=True)]
    texts = [row.cells.get(name) for name in (*INSTRUCTION_COLUMNS, "input")]
    if odd := [text for text in texts if isinstance(text, dict | list)]:
        raise refusal(row.place, f"a question must be text, not {odd[0]!r:.60}")
    return [*earlier, Message("user", "\n".join(str(text).strip() for text in texts if not is_blank(text)))]


def _openai_request(row: Row, request: Any) -> list[Message]:
    """The body of a call to Chat Completions or to Responses, as logs and batch files keep it."""
    if isinstance(request, dict):
        request = as_json(request.get("body", request))
    if not isinstance(request, dict) or not request.keys() & {"messages", "input"}:
        raise refusal(row.place, "its request has no messages")
    turns = request.get("messages") or request.get("input")
    messages = [Message("user", turns)] if isinstance(turns, str) else read_messages(row, turns)
    return [Message("system", request["instructions"]), *messages] if request.get("instructions") else messages

"""Chat messages in OpenAI's form, from the forms in which datasets hold them."""

import json
from typing import Any

from infermeter._workloads.rows import RowError, listing

Message = dict[str, Any]
_MESSAGE_KEYS = ("name", "tool_calls", "tool_call_id", "function_call", "reasoning_content")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function")},
    **dict.fromkeys(("human", "prompter", "observation"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "function_call"), "assistant"),
}


def as_messages(prompt: Any) -> list[Message]:
    if not isinstance(prompt, str | list):
        raise RowError(f"the prompt is {str(prompt)[:40]!r}, but expected text or a list of messages.")
    return [_message(item, number) for number, item in enumerate([prompt] if isinstance(prompt, str) else prompt, 1)]


def _message(item: Any, number: int) -> Message:
    if isinstance(item, str):
        return {"role": "user", "content": item}
    if not isinstance(item, dict):
        raise RowError(f"message {number} is {str(item)[:40]!r}, but expected an object with 'role' and 'content'.")
    speaker, content = item.get("role") or item.get("from"), item.get("content", item.get("value"))
    extras = {key: item[key] for key in _MESSAGE_KEYS if item.get(key) is not None}
    if speaker is None or not (extras or item.keys() & {"content", "value"}):
        raise RowError(
            f"message {number} has the keys {listing(item)}; expected 'role' and 'content', or 'from' and 'value'."
        )
    if not isinstance(content, str | list) and not (content is None and extras):
        raise RowError(f"message {number} holds {json.dumps(content, default=str)[:40]}, but expected text.")
    if (role := _ROLES.get(str(speaker).strip().lower())) is None:
        raise RowError(f"message {number} has the role {str(speaker)[:40]!r}; expected one of {listing(_ROLES)}.")
    if isinstance(content, list):
        content = [part if isinstance(part, dict) else text_part(str(part)) for part in content]
    return {"role": role, "content": content, **extras}


def text_of(message: Message) -> str:
    content = message["content"]
    if isinstance(content, list):
        return "".join(str(part.get("text") or "") for part in content)
    return content or ""


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}

"""Keeps keys out of every output. Whoever takes a secret in calls `remember`; outside text passes `scrub`."""

import json
import re
from typing import Any
from urllib.parse import quote, unquote

HIDDEN = "***"
_SECRET_NAME = re.compile(r"(?i)auth|api.?key|(^|[^a-z])key$|token$|secret|passw|cookie|credential|signature")
_USERINFO = re.compile(r"^((?:[\w.-]+=)?(?:[a-zA-Z][\w+.-]*://)?)([^/?#\s]*)@")
_QUERY_VALUE = re.compile(r"([?&][^=&#\s]+=)([^&#\s]+)")
_DISTINCTIVE_LENGTH = 8  # a shorter value is hidden only as a whole word, or it would garble ordinary text
_known: set[str] = set()


def remember(value: str) -> None:
    """Hide this value from now on, also as JSON and URLs spell it."""
    if value.strip() and value != HIDDEN:
        _known.update({value, json.dumps(value)[1:-1], quote(value, safe=""), unquote(value)})


def remember_named(name: str, value: str) -> None:
    """Remember a header's or parameter's value and each part of it, such as what follows `Bearer`."""
    for part in {value, value.split(" ", 1)[-1], *re.findall(r"=([^;, ]+)", value)}:
        if _SECRET_NAME.search(name) or len(part) >= _DISTINCTIVE_LENGTH:
            remember(part)


def scrub(text: str) -> str:
    """The text with every remembered secret hidden."""
    for secret in sorted(_known, key=len, reverse=True):
        if len(secret) >= _DISTINCTIVE_LENGTH:
            text = text.replace(secret, HIDDEN)
        else:
            text = re.sub(rf"(?<![\w.]){re.escape(secret)}(?!\w|\.\w)", HIDDEN, text)
    return text


def public_url(url: str) -> str:
    """The URL with its login and query values hidden; they are remembered too."""
    if login := _USERINFO.match(url):
        remember(login[2].partition(":")[2] or login[2])
    for name, value in _QUERY_VALUE.findall(url):
        remember_named(name[1:-1], value)
    return _QUERY_VALUE.sub(rf"\1{HIDDEN}", _USERINFO.sub(rf"\1{HIDDEN}@", url))


def public_json(value: Any) -> Any:
    """A JSON value with every string under a secret-looking key hidden; they are remembered too."""
    if isinstance(value, list | tuple):
        return [public_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    hidden = {key for key, item in value.items() if isinstance(item, str) and _SECRET_NAME.search(str(key))}
    for key in hidden:
        remember(value[key])
    return {key: HIDDEN if key in hidden else public_json(item) for key, item in value.items()}

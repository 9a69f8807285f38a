"""A dataset's rows as requests, sent as they are written."""

import random
from array import array
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from msgspec import Struct

from infermeter._model.errors import InputError
from infermeter._model.lengths import parse_lengths
from infermeter._model.note import Note
from infermeter._model.request import Request
from infermeter._workloads.dataset_file import Entry, read_dataset
from infermeter._workloads.draws import Draws
from infermeter._workloads.messages import Message, text_of, text_part
from infermeter._workloads.rows import where
from infermeter._workloads.setting import Setting
from infermeter._workloads.tokenizer import count_tokens
from infermeter._workloads.words import Piece, derive

_UNIQUE_WORDS = 4
_INSTRUCTING = ("system", "developer")


class Turn(Struct, frozen=True, gc=False):
    messages: list[Message]  # what it adds to the conversation
    blocks: list[Piece]  # one for each message
    output_tokens: int | None

    @property
    def tokens(self) -> int:
        return sum(tokens for _, tokens in self.blocks)


class Script(Struct, frozen=True, gc=False):
    turns: list[Turn]
    body: dict[str, Any]


class Library(Struct, frozen=True, weakref=True):
    """The rows that can be sent."""

    scripts: list[Script]
    facts: dict[str, Any]
    warnings: list[Note]


def read_library(
    path: Path, asked_format: str | None, columns: dict[str, str], turns: int | None, tokenizer: str | None
) -> Library:
    file = read_dataset(path, asked_format, columns)
    scripts = _scripts(file.entries, turns, tokenizer)
    empty = [entry.place for entry, script in zip(file.entries, scripts, strict=True) if script is None]
    lack = "an empty prompt, no user message or an output length of 0"
    if len(empty) == len(scripts):
        raise InputError(f"{where(path, empty[0])}: nothing to send. Every row has {lack}.")
    warnings = []
    if empty:
        message = f"Left out {len(empty):,} of {len(scripts):,} rows for {lack}. The first: {where(path, empty[0])}."
        warnings.append(Note("rows_empty", message))
    if (turns or 1) > 1 and all(len(script.turns) == 1 for script in scripts if script):
        message = f"No row of {path.name} has a second user message, so --turns has no effect."
        warnings.append(Note("single_turns", message))
    facts = {
        "format": file.format,
        "columns": file.columns,
        "rows": len(scripts),
        "rows_empty": len(empty),
        "history": "live" if turns else "recorded",
        "lengths_from": "tokenizer" if tokenizer else "characters",
    }
    return Library([script for script in scripts if script], facts, warnings)


def _scripts(entries: Sequence[Entry], turns: int | None, tokenizer: str | None) -> list[Script | None]:
    """None for a row with nothing to ask, or that asks for no reply."""
    plans = [_exchanges(entry, turns) if entry.output_tokens != 0 else [] for entry in entries]
    texts = list(dict.fromkeys(text_of(m) for plan in plans for asked, reply in plan for m in (*asked, *reply)))
    sizes = dict(zip(texts, enumerate(count_tokens(texts, tokenizer)), strict=True))

    def turn(entry: Entry, asked: list[Message], reply: list[Message]) -> Turn:
        recorded = sum(sizes[text_of(message)][1] for message in reply)
        return Turn(asked, [sizes[text_of(message)] for message in asked], entry.output_tokens or recorded or None)

    return [
        Script([turn(entry, *exchange) for exchange in plan], entry.body) if plan else None
        for entry, plan in zip(entries, plans, strict=True)
    ]


def _exchanges(entry: Entry, turns: int | None) -> list[tuple[list[Message], list[Message]]]:
    """What each request adds, with its recorded reply. Without `turns`, one request has the recorded history."""
    messages = entry.messages
    questions = [at for at, message in enumerate(messages) if message["role"] == "user" and _has_content(message)]
    if not questions:
        return []
    if turns is None and not entry.first_exchange:
        end = max(at for at, message in enumerate(messages) if at == questions[-1] or message["role"] == "tool") + 1
        return [(messages[:end], [message for message in messages[end:] if message["role"] == "assistant"])]
    opening = [message for message in messages[: questions[0]] if message["role"] in _INSTRUCTING]
    return [
        (
            [*opening, messages[at]] if at == questions[0] else [messages[at]],
            [message for message in messages[at:end] if message["role"] == "assistant"],
        )
        for at, end in zip(questions[: turns or 1], [*questions[1:], None], strict=False)
    ]


def _has_content(message: Message) -> bool:
    content = message["content"]
    return bool(content.strip() if isinstance(content, str) else content)


class Dataset:
    """Goes through all rows before it sends any again. The warm-up is random text of the rows' lengths."""

    offsets_s = None

    def __init__(self, setting: Setting, scripts: Sequence[Script]) -> None:
        spec = setting.spec
        self._setting, self._scripts = setting, list(scripts)
        if spec.shuffle:
            random.Random(derive(setting.seed, "order")).shuffle(self._scripts)
        self._before = array("q", accumulate((len(script.turns) for script in self._scripts), initial=0))
        self._outputs = parse_lengths(spec.output_lengths, "--output-tokens")
        self._draws = Draws(setting.seed, "output")
        self._first_own, self._first_reply = derive(setting.seed, "prompt"), derive(setting.seed, "reply")
        openings = set[int]()
        self._shares_opening = bytearray()  # with an earlier row, as a common system prompt does
        for script in self._scripts:
            opening = script.turns[0].blocks[0][0]
            self._shares_opening.append(opening in openings and len(script.turns[0].blocks) > 1)
            openings.add(opening)

    def requests_before(self, conversation: int) -> int:
        passes, row = divmod(conversation, len(self._scripts))
        return passes * self._before[-1] + self._before[row]

    def request(self, conversation: int, replies: Sequence[str] = ()) -> Request:
        setting, row = self._setting, conversation % len(self._scripts)
        script, first = self._scripts[row], self.requests_before(conversation)
        own = (self._first_own + conversation, max(1, script.turns[0].tokens) if conversation < 0 else _UNIQUE_WORDS)
        if conversation < 0:
            tokens, output = setting.overhead + own[1], self._output(script.turns[0], first)
            return Request(prompt=setting.text([own]), input_tokens=tokens, output_tokens=output, blocks=[own])
        messages: list[Message] = []
        blocks = [own] if setting.spec.unique_prompts else []
        shared = script.turns[0].blocks[0][1] if self._shares_opening[row] and not blocks else 0
        for number, turn in enumerate(script.turns[: len(replies) + 1]):
            if number:
                messages.append({"role": "assistant", "content": replies[number - 1]})
                shared = setting.overhead + sum(tokens for _, tokens in blocks)
            messages += turn.messages
            blocks += [*turn.blocks, (self._first_reply + first + number, self._output(turn, first + number))]
        if setting.spec.unique_prompts:
            messages[0] = _prefixed(messages[0], f"{setting.text([own])}\n")
        plain = len(messages) == 1 and isinstance(messages[0]["content"], str)
        return Request(
            prompt="\n\n".join(map(text_of, messages)) if setting.writer else "",
            messages=() if plain or not setting.writer else messages,
            input_tokens=setting.overhead + max(1, sum(tokens for _, tokens in blocks[:-1])),
            output_tokens=blocks[-1][1],
            shared_tokens=shared,
            blocks=() if setting.writer else [block for block in blocks if block[1]],
            body=script.body,
        )

    def _output(self, turn: Turn, index: int) -> int:
        if turn.output_tokens and not self._setting.spec.output_tokens:
            return turn.output_tokens
        return self._draws.length(self._outputs, index)


def _prefixed(message: Message, words: str) -> Message:
    content = message["content"] or ""
    return message | {"content": words + content if isinstance(content, str) else [text_part(words), *content]}


def fitting(script: Script, context: int, output_tokens: int | None, default: int) -> Script | None:
    """The turns that fit the model's context together with their replies."""
    lengths = (
        turn.tokens + ((turn.output_tokens or default) if output_tokens is None else output_tokens)
        for turn in script.turns
    )
    count = sum(total <= context for total in accumulate(lengths))
    if count == len(script.turns):
        return script
    return Script(script.turns[:count], script.body) if count else None

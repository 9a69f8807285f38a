"""The reader that all text-generating APIs share. Each API only says what its events and whole bodies mean."""

from array import array
from codecs import BOM_UTF8
from collections.abc import Iterable

from infermeter._model.record import Record
from infermeter._protocols.api import Call, Reader, ReplyError
from infermeter._protocols.sse import EventSplitter, too_large

MAX_CHUNKS = 2_000_000
_CHARACTERS_PER_TOKEN = 4
_LONGEST_LIKELY_TOKEN = 8  # where chunks average more characters than this, they hold several tokens


def too_many_chunks() -> ReplyError:
    return ReplyError("too_large", f"The reply went on past {MAX_CHUNKS:,} chunks.")


class GenerationReader(Reader):
    """The body's first byte, not its Content-Type, tells a stream from one JSON document: gateways mislabel both."""

    def __init__(self, call: Call, headers: dict[str, str]) -> None:
        self.call = call
        self.chunk_us = array("q")
        self.answer_us: int | None = None
        self.characters = 0
        self.has_output = False  # of a kind that `characters` does not count
        self.finish_reason: str | None = None
        self.input_tokens: int | None = None
        self.output_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.answer: list[str] | None = [] if call.continues else None
        self._events: EventSplitter | None = None
        self._whole: bytearray | None = None

    def on_event(self, data: bytes, at_us: int) -> None:
        raise NotImplementedError

    def on_whole(self, body: bytes) -> None:
        raise NotImplementedError

    def output(self, at_us: int | None, answer: str | None, other_characters: int = 0, is_answer: bool = False) -> None:
        """One chunk (or, with no time, a whole reply) carried answer text, reasoning or a tool call."""
        if answer:
            other_characters += len(answer)
            if self.answer is not None:
                self.answer.append(answer)
        self.characters += other_characters
        if at_us is not None:
            self.chunk_us.append(at_us)
            if self.answer_us is None and (answer or is_answer):
                self.answer_us = at_us
            self.chunks += 1
            if self.chunks > MAX_CHUNKS:
                raise too_many_chunks()

    def feed(self, data: bytes, at_us: int) -> int:
        splitter = self._events
        if splitter is None:
            return self._feed_unstreamed(data, at_us)
        if self.ended:
            return 1
        comments, fault = splitter.comments, None
        try:
            events = splitter.feed(data)
        except ReplyError as error:
            events, fault = splitter.found, error.with_traceback(None)
        for event in events:
            if not self.ended:
                self.on_event(event, at_us)
        if fault and not self.ended:
            raise ReplyError(fault.kind, str(fault))
        return len(events) + splitter.comments - comments

    @property
    def between_events(self) -> bool:
        return not self.ended and (self._events.idle if self._events else self._whole is None)

    def take_plain(self, chunk_us: bytes, characters: int, texts: Iterable[str], *, is_answer: bool) -> None:
        """A run of events that held only text, and were read elsewhere."""
        self._events = self._events or EventSplitter(self.call.target.max_event_bytes)
        first = len(self.chunk_us)
        self.chunk_us.frombytes(chunk_us)
        self.chunks += len(self.chunk_us) - first
        self.characters += characters
        if is_answer and self.answer_us is None:
            self.answer_us = self.chunk_us[first]
        if is_answer and self.answer is not None:
            self.answer += texts

    def _feed_unstreamed(self, data: bytes, at_us: int) -> int:
        limit = self.call.target.max_event_bytes
        if self._whole is None:
            if not (data := data.removeprefix(BOM_UTF8).lstrip()):
                return 0
            if not data.startswith((b"{", b"[")):
                self._events = EventSplitter(limit)
                return self.feed(data, at_us)
            self._whole = bytearray()
        self._whole += data
        if len(self._whole) > limit:
            raise too_large(limit)
        return 0

    def finish(self) -> None:
        if self._whole is not None:
            self.on_whole(bytes(self._whole))
        elif self._events and not self.ended:
            self._finish_stream(self._events)
        if not (self.characters or self.has_output):
            raise ReplyError("no_output", f"The reply held no output (finish reason: {self.finish_reason}).")
        if self.answer is not None:
            self.text = "".join(self.answer)

    def _finish_stream(self, splitter: EventSplitter) -> None:
        try:
            if last := splitter.flush():
                self.on_event(last, self.last_read_us)
        except ReplyError as error:
            if error.kind != "bad_reply":
                raise
            raise ReplyError("truncated", "The stream ended in the middle of an event.") from None
        if not (self.ended or self.finish_reason):
            raise ReplyError("truncated", "The stream ended with neither a finish reason nor an end marker.")

    def fill(self, record: Record) -> None:
        record.chunk_us = self.chunk_us.tolist()
        record.answer_us = self.answer_us
        record.finish_reason = self.finish_reason
        record.cached_tokens = self.cached_tokens
        # A count of 0 beside real output is a gateway's placeholder.
        record.input_tokens = self.input_tokens or record.asked_input_tokens
        if not self.input_tokens:
            record.input_source = "asked"
        if self.output_tokens:
            record.output_tokens = self.output_tokens
        elif self.chunks and self.characters <= self.chunks * _LONGEST_LIKELY_TOKEN:
            record.output_tokens, record.output_source = self.chunks, "chunks"
        elif self.characters:
            record.output_tokens = max(1, self.chunks, round(self.characters / _CHARACTERS_PER_TOKEN))
            record.output_source = "characters"
        if self._whole is not None and self.call.target.stream:
            record.flags.append("not_streamed")
        if self._events and not self.ended and record.status == "ok":
            record.flags.append("no_end_marker")

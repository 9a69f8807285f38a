"""OpenAI-style chat and completions, whose replies differ only in where a choice keeps its text."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct

from infermeter._model.record import Record
from infermeter._protocols.api import Api, Call, Encoded, ReplyError
from infermeter._protocols.generation import MAX_CHUNKS, GenerationReader
from infermeter._protocols.json_body import decoder, encode_json, error_text
from infermeter._protocols.sound import Sound

Count = Annotated[int, Meta(ge=0, le=2**40)]
FAILED_FINISHES = ("error", "abort")


class TypedEvent(Struct, gc=False):
    """What the events of the other APIs share: a type, and the ways in which servers report an error."""

    type: str = ""
    object: Any = None
    error: Any = None

    def check(self, data: bytes) -> None:
        if self.error or self.object == "error" or self.type.endswith("error"):
            raise ReplyError("stream_error", error_text(self.error or data))


def is_done(data: bytes) -> bool:
    return data.strip() == b"[DONE]"


class Speech(Struct, gc=False):
    data: str | None = None
    transcript: str | None = None


class Delta(Struct, gc=False):
    content: str | list[dict[str, Any]] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    function_call: dict[str, Any] | None = None
    audio: Speech | None = None


class Choice(Struct, gc=False):
    delta: Delta | None = None
    message: Delta | None = None
    text: str | None = None
    finish_reason: str | None = None
    audio_metadata: dict[str, Any] | None = None


class InputDetails(Struct, gc=False):
    cached_tokens: Count | None = None


class OutputDetails(Struct, gc=False):
    audio_tokens: Count | None = None


class Usage(Struct, gc=False):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: InputDetails | None = None
    completion_tokens_details: OutputDetails | None = None


class Chunk(Struct, gc=False):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None
    message: Any = None  # with "object": "error", older vLLM and SGLang put an error's fields at the top
    modality: str | None = "text"  # vLLM-Omni says here what `content` holds


_decode = decoder(Chunk)


class OpenAiReader(GenerationReader):
    _sound: Sound | None = None
    _audio_tokens = 0
    _sound_chunks: "array[int]"  # the places of the audio pieces among all chunks

    def on_event(self, data: bytes, at_us: int) -> None:
        if len(data) < 16 and data.strip() in (b"[DONE]", b""):
            self.ended = bool(data.strip())
        else:
            self.on_chunk(_decode(data), at_us)

    def on_whole(self, body: bytes) -> None:
        self.on_chunk(_decode(body), None)

    def on_chunk(self, chunk: Chunk, at_us: int | None) -> None:
        if chunk.error or (chunk.message and chunk.choices is None):
            raise ReplyError("stream_error", error_text(chunk.error or chunk.message))
        for choice in chunk.choices or ():
            if delta := choice.delta or choice.message:
                if delta.audio or chunk.modality != "text":
                    self._on_media(chunk.modality, choice, delta, at_us)
                elif type(delta.content) is str and delta.content:
                    self.output(at_us, delta.content)
                else:
                    self._on_other_delta(delta, at_us)
            elif choice.text:
                self.output(at_us, choice.text)
            if choice.finish_reason:
                self.finish_reason = choice.finish_reason
                if choice.finish_reason in FAILED_FINISHES:
                    raise ReplyError("stream_error", f"The server ended the reply with {choice.finish_reason!r}.")
        if usage := chunk.usage:
            self.input_tokens = usage.prompt_tokens or self.input_tokens
            self.output_tokens = usage.completion_tokens or self.output_tokens
            if usage.prompt_tokens_details:
                self.cached_tokens = usage.prompt_tokens_details.cached_tokens
            if usage.completion_tokens_details:
                self._audio_tokens = usage.completion_tokens_details.audio_tokens or 0

    def finish(self) -> None:
        self.has_output |= self._sound is not None
        super().finish()
        if self._sound:
            if self.cut_short and not self.ended:  # the text's finish reason may come long before the sound's end
                raise ReplyError("truncated", "The server hung up in the middle of the audio.")
            self.kept = self._sound.finish(whole=True)
        elif "audio" in (_asked(self.call, "modalities") or ()):
            raise ReplyError("no_output", "Audio was asked for, but the reply held none.")

    def fill(self, record: Record) -> None:
        if not self._sound:
            return super().fill(record)
        self.chunks = len(self.chunk_us)
        if self._audio_tokens:  # the length asked for covers both kinds
            self.output_tokens = max(0, (self.output_tokens or 0) - self._audio_tokens)
            record.asked_output_tokens = None
        super().fill(record)
        if self.chunk_us:
            record.late_reads = [(at - bisect_left(self._sound_chunks, at), doubt) for at, doubt in record.late_reads]
        elif not self.characters:
            record.output_tokens = None
        return self._sound.fill(record)

    def _on_media(self, modality: str | None, choice: Choice, delta: Delta, at_us: int | None) -> None:
        speech = delta.audio or Speech()
        data = speech.data
        if modality == "audio":
            data = data or (delta.content if isinstance(delta.content, str) else None)
        elif modality in (None, "text") and isinstance(delta.content, str) and delta.content:
            self.output(at_us, delta.content)
            speech.transcript = None
        elif modality in (None, "text"):
            self._on_other_delta(delta, at_us)
        else:
            self.has_output |= bool(delta.content)
        if speech.transcript:
            self.output(at_us, speech.transcript)
        if data:
            self._on_sound(data, choice.audio_metadata or {}, self.last_read_us if at_us is None else at_us)

    def _on_sound(self, data: str, stated: dict[str, Any], at_us: int) -> None:
        if not self._sound:
            self._sound, self._sound_chunks = Sound(self.call), array("q")
            asked = _asked(self.call, "audio")
            kind = asked.get("format") if isinstance(asked, dict) else None
            # Some servers stream raw samples although WAV was asked for.
            self._sound.describe(None if kind == "wav" else kind)
            self._sound.describe(stated.get("format"), stated.get("sample_rate_hz"), stated.get("channels"))
        self._sound.feed_base64(data, at_us)
        if len(self._sound_chunks) < self._sound.pieces and self.chunks < MAX_CHUNKS:
            self._sound_chunks.append(self.chunks)
            self.chunks += 1

    def _on_other_delta(self, delta: Delta, at_us: int | None) -> None:
        parts = delta.content if isinstance(delta.content, list) else []
        answer = "".join(str(part.get("text") or "") for part in parts) or delta.refusal
        thinking = sum(len(str(part.get("thinking") or "")) for part in parts)
        reasoning = len(delta.reasoning_content or delta.reasoning or "") + thinking
        functions = [call.get("function") for call in delta.tool_calls or ()] + [delta.function_call]
        called = sum(
            len(str(function.get(key) or ""))
            for function in functions
            if isinstance(function, dict)
            for key in ("name", "arguments")
        )
        if answer or reasoning or called:
            self.output(at_us, answer, reasoning + called, is_answer=bool(called))


def _asked(call: Call, field: str) -> list[Any] | dict[str, Any] | None:
    value = call.target.extra_body.get(field, call.request.body.get(field))
    return value if isinstance(value, list | dict) else None


def _body(call: Call, prompt: dict[str, Any]) -> Encoded:
    dialect, wanted = call.target.dialect, call.request.output_tokens
    body = {"model": call.model, **prompt, "stream": call.target.stream}
    if wanted is not None:
        body[dialect.length_field] = wanted
        if dialect.ignore_eos:
            body["ignore_eos"] = True
    if call.target.stream and dialect.stream_options:
        body["stream_options"] = {"include_usage": True}
    return encode_json(body, call)


def chat_messages(call: Call) -> Sequence[dict[str, Any]]:
    return call.request.messages or [{"role": "user", "content": call.request.prompt}]


def encode_chat(call: Call) -> Encoded:
    return _body(call, {"messages": chat_messages(call)})


def encode_completion(call: Call) -> Encoded:
    return _body(call, {"prompt": call.request.prompt})


CHAT = Api(encode_chat, OpenAiReader)
COMPLETIONS = Api(encode_completion, OpenAiReader)

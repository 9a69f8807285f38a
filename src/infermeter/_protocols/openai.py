"""OpenAI-style chat and completions, whose replies differ only in where a choice keeps its text."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from infermeter._protocols.api import Api, Call, Encoded, ReplyError
from infermeter._protocols.generation import GenerationReader
from infermeter._protocols.json_body import decoder, encode_json, error_text

Count = Annotated[int, Meta(ge=0, le=2**40)]
_FAILED_FINISHES = ("error", "abort")


class Delta(Struct, gc=False):
    content: str | list[dict[str, Any]] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    function_call: dict[str, Any] | None = None


class Choice(Struct, gc=False):
    delta: Delta | None = None
    message: Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class InputDetails(Struct, gc=False):
    cached_tokens: Count | None = None


class Usage(Struct, gc=False):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: InputDetails | None = None


class Chunk(Struct, gc=False):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None
    message: Any = None  # with "object": "error", older vLLM and SGLang put an error's fields at the top


_decode = decoder(Chunk)


class OpenAiReader(GenerationReader):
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
                if type(delta.content) is str and delta.content:
                    self.output(at_us, delta.content)
                else:
                    self._on_other_delta(delta, at_us)
            elif choice.text:
                self.output(at_us, choice.text)
            if choice.finish_reason:
                self.finish_reason = choice.finish_reason
                if choice.finish_reason in _FAILED_FINISHES:
                    raise ReplyError("stream_error", f"The server ended the reply with {choice.finish_reason!r}.")
        if usage := chunk.usage:
            self.input_tokens = usage.prompt_tokens or self.input_tokens
            self.output_tokens = usage.completion_tokens or self.output_tokens
            if usage.prompt_tokens_details:
                self.cached_tokens = usage.prompt_tokens_details.cached_tokens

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


def _body(call: Call, prompt: dict[str, Any]) -> Encoded:
    dialect, wanted = call.target.dialect, call.request.output_tokens
    body = {"model": call.model, **prompt, "stream": call.target.stream}
    if wanted is not None:
        body |= dict.fromkeys(dialect.length_fields, wanted)
        if dialect.ignore_eos:
            body["ignore_eos"] = True
    if call.target.stream and dialect.stream_options:
        body["stream_options"] = {"include_usage": True}
    return encode_json(body, call)


def encode_chat(call: Call) -> Encoded:
    return _body(call, {"messages": call.request.messages or [{"role": "user", "content": call.request.prompt}]})


def encode_completion(call: Call) -> Encoded:
    return _body(call, {"prompt": call.request.prompt})


CHAT = Api(encode_chat, OpenAiReader)
COMPLETIONS = Api(encode_completion, OpenAiReader)

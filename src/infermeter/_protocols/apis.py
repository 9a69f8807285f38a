"""Every API, by its name in --api."""

from infermeter._protocols import kserve, messages, openai, pooling, responses, speech, transcription
from infermeter._protocols.api import Api

APIS: dict[str, Api] = {
    "chat": openai.CHAT,
    "completions": openai.COMPLETIONS,
    "responses": responses.RESPONSES,
    "messages": messages.MESSAGES,
    "speech": speech.SPEECH,
    "transcription": transcription.TRANSCRIPTION,
    "embeddings": pooling.EMBEDDINGS,
    "rerank": pooling.RERANK,
    "kserve": kserve.KSERVE,
}

"""Every API, by its name in --api."""

from infermeter._protocols import kserve, openai
from infermeter._protocols.api import Api

APIS: dict[str, Api] = {
    "chat": openai.CHAT,
    "completions": openai.COMPLETIONS,
    "kserve": kserve.KSERVE,
}

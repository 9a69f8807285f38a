"""A warning or a finding."""

from msgspec import Struct


class Note(Struct, frozen=True):
    code: str
    message: str  # what was seen, the likely cause and the next step

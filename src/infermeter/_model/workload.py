"""What to send, as the user asked for it."""

from typing import Any, TypedDict

from msgspec import Struct


class WorkloadFlags(TypedDict, total=False):
    input_tokens: str | int
    """Prompt length."""
    output_tokens: str | int
    """Reply length."""


class WorkloadSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    input_tokens: str = "256"
    output_tokens: str = "128"
    trace: str | None = None

    def label(self) -> dict[str, Any]:
        """The few asked-for values that tell this workload from others in a sweep or a comparison."""
        return {"input_tokens": self.input_tokens, "output_tokens": self.output_tokens}


def parse_workloads(flags: WorkloadFlags) -> list[WorkloadSpec]:
    """One spec per combination of the listed lengths."""
    raise NotImplementedError

"""What a tuning study adds to a result."""

from msgspec import Struct


class Study(Struct, frozen=True, kw_only=True):
    latency: str = "e2e_ms.p50"  # the two objectives, by dotted key
    throughput: str = "output_tps"

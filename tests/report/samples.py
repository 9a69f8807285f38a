"""Results to draw, computed from made-up records."""

import random
from typing import Any

from infermeter._metrics.point import summarize
from infermeter._metrics.tally import Tally
from infermeter._model.load import Load
from infermeter._model.record import Record
from infermeter._model.result import Point, Result
from infermeter._model.slo import parse_slo
from infermeter._model.spec import ClientFacts, Measurement, Spec
from infermeter._model.workload import WorkloadSpec

TARGET = {"url": "http://localhost:8000/v1/chat/completions", "api": "chat", "model": "tiny"}


def point(level: int = 8, *, requests: int = 120, fail_every: int = 0, slo: tuple[str, ...] = ()) -> Point:
    """A closed loop on a server whose tokens slow down with the load."""
    load = Load(shape="concurrency", level=level)
    spec = Spec(load=load, workload=WorkloadSpec(), slo=parse_slo({"slo": list(slo)}))
    tally, chance, free_at = Tally(spec), random.Random(level), [0] * level
    for index in range(requests):
        sent, first, gap = free_at[index % level], int(chance.gauss(40, 4) * (1000 + 90 * level)), 9000 + 400 * level
        if fail_every and index % fail_every == 0:
            record = Record(index=index, status="failed", error="http_503", message="busy", sent_us=sent, end_us=first)
        else:
            chunks = [first + gap * token + chance.randrange(900) for token in range(32)]
            sizes = {"input_tokens": 256, "output_tokens": 32}
            record = Record(index=index, status="ok", sent_us=sent, chunk_us=chunks, end_us=chunks[-1], **sizes)
        free_at[index % level] = sent + record.end_us
        tally.add(record)
    return summarize(tally, Measurement(spec=spec, ending="done", client=ClientFacts(clock="kernel", cpu_share=0.1)))


def result(*points: Point, **fields: Any) -> Result:
    return Result(**{"kind": "measured", "job": "run", "target": TARGET, "points": list(points)} | fields)

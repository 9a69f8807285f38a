"""One metrics page: fetching it, and reading it as the catalogue's signals."""

import functools
import re
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from infermeter._model.secrets import scrub
from infermeter._model.target import basic_auth
from infermeter._telemetry.catalogue import GPU_IDENTITY, MODEL_LABELS, SOURCES, Source, is_gpu

if TYPE_CHECKING:
    import httpx

MAX_PAGE_BYTES = 16 << 20
PROCESS_START = "process_start_time_seconds"
_LARGEST_VALUE = 1e18  # beyond it lie NVIDIA's marks for "no value", and sums that overflow
_SAMPLE = re.compile(r'[ \t]*+(?:\{((?:[^"}]++|"(?:[^"\\]++|\\.)*+")*+)\})?+[ \t]*+(\S+)')
_NAME = re.compile(r"(?m)^[ \t]*+([\w:]++)(.*)")
_METRICS = {source.metric for _, source in SOURCES} | {PROCESS_START}
_METRICS_BUT_BUCKETS = {metric for metric in _METRICS if not metric.endswith("_bucket")}

Labels = Mapping[str, str]
SeriesKey = tuple[str, tuple[object, ...]]  # the part, and what tells the series from the others of that part


class FetchError(Exception):
    """Its text says why there is no answer, without naming the address."""

    def __init__(self, reason: str, *, timeout: bool = False) -> None:
        super().__init__(reason)
        self.timeout = timeout


@dataclass
class Snapshot:
    """What one reading of a page said."""

    values: dict[str, dict[SeriesKey, float]] = field(default_factory=dict)
    sources: dict[str, Source] = field(default_factory=dict)
    process_start: float | None = None
    models: set[str] = field(default_factory=set)
    gpu_model: str | None = None


def with_login(headers: Mapping[str, str], url: str) -> Mapping[str, str]:
    """A login written in the URL wins over a key."""
    if not (login := basic_auth(url)):
        return headers
    return {name: value for name, value in headers.items() if name.lower() != "authorization"} | {
        "Authorization": login
    }


def fetch(
    client: "httpx.Client", url: str, headers: Mapping[str, str], timeout_s: float, max_bytes: int
) -> tuple["httpx.Response", bytes]:
    """A GET of bounded time and size. It carries no cookie, which would pin it to one server behind a balancer."""
    import httpx

    deadline, body = time.monotonic() + timeout_s, bytearray()
    try:
        timeouts = {"timeout": httpx.Timeout(timeout_s).as_dict()}
        request = httpx.Request("GET", url, headers={"User-Agent": "infermeter", **headers}, extensions=timeouts)
        response = client.send(request, stream=True)
        try:
            for chunk in response.iter_bytes():
                body += chunk
                if len(body) > max_bytes:
                    raise FetchError(f"the answer is larger than the limit of {max_bytes >> 20} MiB")
                if time.monotonic() > deadline:
                    raise httpx.ReadTimeout("")
        finally:
            response.close()
    except httpx.TimeoutException:
        raise FetchError(f"no complete answer came within {timeout_s:g} s", timeout=True) from None
    except (httpx.HTTPError, httpx.InvalidURL, OSError, RuntimeError) as error:  # the last: a client closed meanwhile
        hint = "; trust its authority with --ca-file, or use --insecure" if "CERTIFICATE" in str(error) else ""
        raise FetchError(scrub(str(error) or type(error).__name__)[:200] + hint) from None
    return response, bytes(body)


@dataclass
class PageReader:
    """Gives a snapshot of its page when called, or raises FetchError."""

    client: "httpx.Client"
    url: str
    headers: Mapping[str, str]
    timeout_s: float
    models: Collection[str] = ()
    buckets: bool = False

    def __call__(self) -> Snapshot:
        # A new connection each time: a kept one would hide a balancer that routes by connection.
        headers = {**self.headers, "Accept": "text/plain;version=0.0.4, */*;q=0.1", "Connection": "close"}
        response, body = fetch(self.client, self.url, headers, self.timeout_s, MAX_PAGE_BYTES)
        if response.status_code != 200:
            raise FetchError(f"it answered HTTP {response.status_code}")
        if body.startswith(b"[") and (moved := _prometheus_route(self.url)):
            self.url = moved
            return self()
        snapshot = parse_page(body.decode("utf-8-sig", "replace"), self.models, buckets=self.buckets)
        # Several engines list a metric only after their first request, so an empty page may yet fill.
        if not snapshot.values and not re.match("text/plain|.*openmetrics", response.headers.get("content-type", "")):
            raise FetchError("its answer is not a Prometheus metrics page")
        return snapshot


def _prometheus_route(url: str) -> str | None:
    """TensorRT-LLM answers /metrics with a JSON list, and has its page here."""
    moved = re.sub(r"(?<!/prometheus)/metrics(?=$|\?)", "/prometheus/metrics", url, count=1)
    return moved if moved != url else None


def parse_page(text: str, models: Collection[str] = (), *, buckets: bool = True) -> Snapshot:
    """Lines that are unknown or broken are skipped. A metric that has series of `models` is read for those alone."""
    samples = _samples(text, _METRICS if buckets else _METRICS_BUT_BUCKETS)
    snapshot = Snapshot(process_start=next((value for _, value in samples.get(PROCESS_START, ())), None))
    for signal, source in SOURCES:
        if signal in snapshot.values or source.metric not in samples:
            continue
        rows = [row for row in samples[source.metric] if all(matcher.accepts(row[0]) for matcher in source.where)]
        values: dict[SeriesKey, float] = {}
        for labels, raw in [row for row in rows if model_of(row[0]) in models] or rows:
            try:
                part, value = source.read(labels, raw)
            except ValueError:  # a bucket without a bound
                continue
            key = part, _identity(signal, source, labels)
            values[key] = max(value, values.get(key, value))
            snapshot.models.update(filter(None, [model_of(labels)]))
            snapshot.gpu_model = labels.get("modelName", snapshot.gpu_model)
        if values:
            snapshot.values[signal], snapshot.sources[signal] = values, source
    return snapshot


def model_of(labels: Labels) -> str | None:
    return next((labels[name] for name in MODEL_LABELS if labels.get(name)), None)


def _identity(signal: str, source: Source, labels: Labels) -> tuple[object, ...]:
    if is_gpu(signal):  # a GPU that several pods share is listed once for each
        return tuple(labels.get(name) for name in GPU_IDENTITY)
    return tuple(sorted(item for item in labels.items() if item[0] != source.part and item[0] not in source.copies))


def _samples(text: str, wanted: set[str]) -> dict[str, list[tuple[Labels, float]]]:
    """Picks the wanted lines out first: parsing a whole page, many times a second, would take CPU from the load."""
    samples: dict[str, list[tuple[Labels, float]]] = {}
    for name, rest in _NAME.findall(text):
        if name in wanted and (sample := _SAMPLE.match(rest)):
            try:
                labels, value = _labels(sample[1]) if sample[1] else {}, float(sample[2])
            except (ValueError, IndexError):
                continue
            if 0 <= value < _LARGEST_VALUE:
                samples.setdefault(name, []).append((labels, value))
    return samples


@functools.lru_cache(maxsize=8192)
def _labels(text: str) -> Labels:
    from prometheus_client.parser import parse_labels

    if len(text) > 4096:  # the library's time grows with the square of this
        raise ValueError("labels too long")
    return parse_labels(text)

"""Watches the server and its GPUs during measurements, from the parent process. A failing scrape only warns."""

import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlsplit

from infermeter._model.note import Note
from infermeter._model.secrets import public_url
from infermeter._model.target import Target, proxy_for
from infermeter._model.telemetry import Page, ServerFacts, TelemetrySpec
from infermeter._telemetry.catalogue import ENGINE_NAMES, is_gpu
from infermeter._telemetry.scraping.nvml import NvmlReader
from infermeter._telemetry.scraping.page import Connections, PageReader
from infermeter._telemetry.scraping.page_log import PageLog, changing_processes
from infermeter._telemetry.scraping.scraper import Reader, Scraper, read_once
from infermeter._telemetry.under_load.figures import (
    Series,
    engine_figures,
    gpu_figures,
    gpu_refreshes,
    merged,
    thinned,
)

SCRAPE_TIMEOUT_S = 5.0  # llama.cpp answers only between its steps, which take seconds on a CPU
_NO_ROLE = "server"


@dataclass(eq=False)
class _Feed:
    name: str
    read: Reader
    role: str | None = None
    gpu: bool = False
    asked: bool = True  # False for a page that was only guessed


class Monitor:
    def __init__(self, spec: TelemetrySpec, target: Target) -> None:
        """Raises InputError if NVML was asked for and cannot be read."""
        self._spec, self._target = spec, target
        self._stack = ExitStack()
        self._connections = Connections(SCRAPE_TIMEOUT_S, target.ca_pem, target.insecure)
        self._stack.callback(self._connections.close)
        self._scraper: Scraper | None = None
        self._origin = 0.0
        self._dropped: list[Note] = []
        self._feeds: list[_Feed] = []
        if spec.nvml:
            nvml = NvmlReader()
            self._stack.callback(nvml.close)
            self._feeds.append(_Feed("NVML", nvml, gpu=True))

    def __enter__(self) -> Self:
        self._feeds += [self._feed(page) for page in self._spec.pages]
        self._feeds += [self._feed(page, gpu=True) for page in self._spec.gpu_pages]
        if self._spec.discover and not self._spec.pages and self._target.api != "kserve-grpc":
            urls = dict.fromkeys(endpoint.url(f"{endpoint.prefix}/metrics") for endpoint in self._target.endpoints)
            guesses = [self._feed(Page(url), asked=False) for url in urls]
            answers = read_once([feed.read for feed in guesses], SCRAPE_TIMEOUT_S)
            self._feeds += [guesses[index] for index in sorted(answers)]
        return self

    def __exit__(self, *_: object) -> None:
        if self._scraper:
            self._scraper.abandon()
        self._stack.close()

    def start(self, origin_unix_s: float) -> None:
        """Takes the baseline and scrapes from then on. Times count from the origin."""
        if self._scraper:
            self._scraper.abandon()
        self._origin = time.monotonic() + origin_unix_s - time.time()
        self._scraper = Scraper([feed.read for feed in self._feeds], self._pause, SCRAPE_TIMEOUT_S, self._elapsed)
        self._scraper.await_baseline()

    def stop(self, output_tokens: int | None) -> ServerFacts:
        """`output_tokens` is all that the client received, warm-up included."""
        duration_s, scraper, self._scraper = self._elapsed(), self._scraper, None
        logs: dict[_Feed, PageLog] = {}
        warnings = []
        for feed, log in zip(list(self._feeds), scraper.finish(), strict=True) if scraper else ():
            usable = any(is_gpu(signal) or not feed.gpu for signal in log.sources)
            if log.changing:
                self._dropped.append(changing_processes(feed.name))
                self._feeds.remove(feed)
            elif usable or feed.asked:
                warnings += _page_warnings(feed, log, usable)
                if usable:
                    logs[feed] = log
            else:
                self._feeds.remove(feed)
        gpus = _gpu_logs(logs)
        warnings += [_slow_exporter(feed.name) for feed, log in gpus.items() if gpu_refreshes(log) < 2]
        engines = {feed: log for feed, log in logs.items() if not feed.gpu}
        named_roles = {page.role or _NO_ROLE for page in self._spec.pages}
        figures, series = _figures(engines, gpus, len(named_roles) > 1, duration_s, output_tokens)
        return ServerFacts(
            figures=figures if logs else {},
            series={name: thinned(points) for name, points in series.items()},
            warnings=[*self._dropped, *warnings],
        )

    def wait_idle(self, timeout_s: float) -> bool | None:
        """Whether nothing runs or waits any more; None if no page tells."""
        deadline = time.monotonic() + timeout_s
        readers = [feed.read for feed in self._feeds if not feed.gpu]
        while True:
            pages = read_once(readers, SCRAPE_TIMEOUT_S).values()
            gauges = [page.values[name] for page in pages for name in ("running", "waiting") if name in page.values]
            if not any(value for gauge in gauges for value in gauge.values()):
                return True if gauges else None
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.1)

    def _elapsed(self) -> float:
        return time.monotonic() - self._origin

    def _pause(self, elapsed_s: float, quickest_s: float, cpu_s: float) -> float:
        return scrape_pause(elapsed_s, quickest_s, cpu_s * len(self._feeds))

    def _feed(self, page: Page, *, gpu: bool = False, asked: bool = True) -> _Feed:
        target, first = self._target, self._target.endpoints[0]
        parts = urlsplit(page.url)
        origin = parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
        own = next((each for each in target.endpoints if (each.scheme, each.host, each.port) == origin), None)
        headers = target.headers if own else {}
        # A proxy that differs from the environment's came from --proxy, which holds for every page.
        by_flag = first.proxy != proxy_for(first.url("/"), None)
        proxy = own.proxy if own else first.proxy if by_flag else proxy_for(page.url, None)
        reader = PageReader(self._connections.through(proxy), page.url, headers, SCRAPE_TIMEOUT_S, target.models)
        return _Feed(public_url(page.url), reader, page.role, gpu, asked)


def scrape_pause(elapsed_s: float, quickest_s: float, cpu_s: float) -> float:
    """Short at first, to catch a burst; long enough to spare the server's event loop and this machine's CPU."""
    for_the_peaks = max(0.05, min(elapsed_s / 40, 0.25), elapsed_s / 5000)
    return max(for_the_peaks, min(10 * quickest_s, 0.5), min(30 * cpu_s, 10.0))


def _gpu_logs(logs: dict[_Feed, PageLog]) -> dict[_Feed, PageLog]:
    """Those asked for, or else what the engines' own pages say of GPUs; never both, which would count them twice."""
    asked = {feed: log for feed, log in logs.items() if feed.gpu}
    return asked or {feed: log for feed, log in logs.items() if any(is_gpu(key) for key, _ in log.gauges)}


def _figures(
    engines: dict[_Feed, PageLog],
    gpus: dict[_Feed, PageLog],
    by_role: bool,
    duration_s: float,
    output_tokens: int | None,
) -> tuple[dict[str, Any], Series]:
    """Prefill and decode workers see the same requests, so with several roles only the GPUs have a total."""
    of_gpus, series = gpu_figures(list(gpus.values()), duration_s, output_tokens)
    of_engines, engine_series = engine_figures([] if by_role else list(engines.values()))
    figures = merged(of_engines, of_gpus)
    figures["scrapes"] = sum(len(log.times) for log in (engines | gpus).values())
    series |= engine_series
    if any(feed.role for feed in (*engines, *gpus)):
        figures["roles"] = {}
        for role in dict.fromkeys(feed.role or _NO_ROLE for feed in (*engines, *(feed for feed in gpus if feed.role))):
            own, own_series = engine_figures([engines[feed] for feed in engines if (feed.role or _NO_ROLE) == role])
            own_gpus, _ = gpu_figures([gpus[feed] for feed in gpus if feed.role == role], duration_s, output_tokens)
            figures["roles"][role] = merged(own, own_gpus)
            series |= {f"{role}.{name}": points for name, points in own_series.items() if by_role}
    return figures, series


def _page_warnings(feed: _Feed, log: PageLog, usable: bool) -> list[Note]:
    warnings = []
    if log.failures:
        tried = len(log.failures) + len(log.times)
        loss = "Peaks may be too low" if log.whole else "Its counts are missing" if usable else "Check the URL"
        warnings.append(
            Note(
                "scrape_failed",
                f"{len(log.failures)} of {tried} scrapes of {feed.name} failed: {log.last_error}. {loss}; "
                "the client's figures are not affected.",
            )
        )
    if log.times and not usable:
        wanted = "a DCGM exporter" if feed.gpu else ENGINE_NAMES
        message = f"{feed.name} has no metric of {wanted}. Check the URL, and that the server has its metrics on."
        warnings.append(Note("no_known_metrics", message))
    if log.restarts:
        message = (
            f"The counters at {feed.name} began again during the measurement, so the server probably restarted. "
            "Its counts miss what it did just before. Check its log, and measure again."
        )
        warnings.append(Note("server_restarted", message))
    return warnings


def _slow_exporter(name: str) -> Note:
    return Note(
        "gpu_readings_stale",
        f"The GPU readings of {name} changed less than twice, so they may date from before the load. A DCGM exporter "
        "samples every 30 s by default: start it with -c 1000, or measure for longer.",
    )

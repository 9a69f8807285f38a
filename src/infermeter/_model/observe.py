"""What to observe: the flags of `observe`, and what they come to."""

import math
import os
import re
from datetime import UTC, datetime, tzinfo
from pathlib import Path
from typing import TypedDict
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from msgspec import Struct

from infermeter._model import secrets
from infermeter._model.errors import InputError, unknown
from infermeter._model.target import parse_headers, read_ca_file
from infermeter._model.units import parse_count, parse_seconds

MAX_STEPS = 11_000  # Prometheus refuses more points per series
MAX_WINDOW_S = 400 * 86400
DEFAULT_STEPS = 60
LABEL_NAME = "[a-zA-Z_][a-zA-Z0-9_]*"
_CLOCK_SKEW_S = 60


class WindowFlags(TypedDict, total=False):
    start: str | float
    """2026-10-19T17:40, with or without an offset, or Unix seconds."""
    end: str | float
    """Default: now."""
    last: str | float
    """The window's length, back from its end (default 1h)."""
    timezone: str
    """A name (Asia/Shanghai) or an offset (+08:00), for times without one and for the report. Default: UTC."""
    step: str | float
    """Between the points of the time series. Default: a 60th of the window."""


class FleetFlags(TypedDict, total=False):
    match: list[str]
    """Which engine series to read, as in PromQL: 'model_name="x"'. Repeatable."""
    replica_label: str
    """The label that names a replica (default instance)."""
    pool_label: str
    """The label that groups replicas into pools. Default: one pool per model."""
    gpu_label: str
    """The label that ties a GPU to its replica, as NAME or ENGINE_LABEL=GPU_LABEL. Default: pod."""
    facts: Path
    """A YAML or JSON file of deployment facts, shown as declared."""
    anonymize: bool
    """Put aliases in place of every host, address and label value."""


class ScrapeFlags(TypedDict, total=False):
    scrape: list[str]
    """Read these /metrics pages, each as URL or POOL=URL, instead of Prometheus."""
    duration: str | float
    """How long to scrape (default 1m)."""


class AccessFlags(TypedDict, total=False):
    token: str
    """A bearer token. Default: PROMETHEUS_TOKEN. For basic auth, write USER:PASSWORD@ in the URL."""
    tenant: str
    """Sent as X-Scope-OrgID."""
    header: list[str]
    """'Name: value'. Repeatable."""
    ca_file: Path
    """Trust this certificate authority."""
    insecure: bool
    """Do not verify the server's certificate."""
    proxy: str
    """An HTTP proxy's URL, or 'none'. Default: HTTP_PROXY or HTTPS_PROXY, but never for loopback."""
    timeout: str | float
    """Limit on one query (default 60s) or scrape (5s)."""
    max_in_flight: int
    """Queries at a time (default 4)."""


class ObserveFlags(WindowFlags, FleetFlags, ScrapeFlags, AccessFlags, total=False):
    out: Path


class Window(Struct, frozen=True):
    start: float  # Unix time
    end: float
    step_s: float
    zone: tzinfo = UTC

    @property
    def duration_s(self) -> float:
        return self.end - self.start

    @property
    def steps(self) -> int:
        return int(self.duration_s / self.step_s + 1e-6)

    def moment(self, offset_s: float) -> datetime:
        return datetime.fromtimestamp(self.start + offset_s, self.zone)


class Access(Struct, frozen=True, kw_only=True):
    """Holds secrets."""

    headers: dict[str, str]
    ca_pem: str | None = None
    insecure: bool = False
    proxy: str | None = None  # as asked for
    timeout_s: float
    max_in_flight: int = 4


def parse_access(flags: AccessFlags, *, scraping: bool) -> Access:
    token = flags.get("token", "" if scraping else os.environ.get("PROMETHEUS_TOKEN", "")).strip()
    secrets.remember(token)
    if not all(text.isascii() and text.isprintable() for text in (token, flags.get("tenant", ""))):
        raise InputError("The token or --tenant holds a character that a header cannot carry.")
    headers = parse_headers(flags.get("header", []))
    for name, value in ("Authorization", token and f"Bearer {token}"), ("X-Scope-OrgID", flags.get("tenant", "")):
        if value and name.lower() not in map(str.lower, headers):
            headers[name] = value
    return Access(
        headers=headers,
        ca_pem=read_ca_file(flags["ca_file"]) if "ca_file" in flags else None,
        insecure=flags.get("insecure", False),
        proxy=flags.get("proxy"),
        timeout_s=parse_seconds(flags.get("timeout", 5 if scraping else 60), "--timeout"),
        max_in_flight=min(parse_count(flags.get("max_in_flight", 4), "--max-in-flight"), 64),
    )


def parse_window(flags: WindowFlags, now: float) -> Window:
    if "start" in flags and "end" in flags and "last" in flags:
        raise InputError("--start, --end and --last together say too much. Give two of them at most.")
    zone = parse_zone(flags["timezone"]) if "timezone" in flags else None
    first = _parse_time(flags["start"], "--start", zone, now) if "start" in flags else None
    last = _parse_time(flags["end"], "--end", zone, now) if "end" in flags else None
    length_s = parse_seconds(flags.get("last", "1h"), "--last")
    end = last.timestamp() if last else first.timestamp() + length_s if first and "last" in flags else math.ceil(now)
    start = first.timestamp() if first else end - length_s
    if max(start, end) > now + _CLOCK_SKEW_S:
        raise InputError(
            f"The window {'starts' if start > now else 'ends'} in the future, so its rates would read too low. "
            f"A time without an offset is read as {zone or UTC}; --timezone changes that."
        )
    if end - start < 1:
        raise InputError("The window is empty: its start must be at least a second before its end.")
    if end - start > MAX_WINDOW_S:
        raise InputError(f"The window is longer than the limit of {MAX_WINDOW_S // 86400} days. Check --start.")
    if start < 0:
        raise InputError("The window starts before 1970. Check --start and --end.")
    step_s = parse_seconds(flags["step"], "--step") if "step" in flags else (end - start) / DEFAULT_STEPS
    step_s = min(max(step_s, 1), end - start) * 1000 // 1 / 1000
    if (end - start) / step_s >= MAX_STEPS:
        raise InputError(
            f"--step {flags['step']} gives {(end - start) / step_s:,.0f} points per series, and Prometheus allows "
            f"{MAX_STEPS:,}. Use a step of at least {(end - start) // MAX_STEPS + 1:.0f}s, or a shorter window."
        )
    stated = first or last
    return Window(start, end, step_s, zone or (stated and stated.tzinfo) or UTC)


def parse_zone(text: str) -> tzinfo:
    name = text.strip()
    try:
        if name.upper() in ("UTC", "Z", "GMT"):
            return UTC
        if offset := re.fullmatch(r"(?i)(?:UTC|GMT)?([+-])(\d\d?):?(\d\d)?", name):
            return datetime.strptime(f"{offset[1]}{offset[2]:0>2}{offset[3] or '00'}", "%z").tzinfo or UTC
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        names = {known.lower(): known for known in available_timezones()}
        if name.lower() in names:
            return ZoneInfo(names[name.lower()])
        raise unknown("--timezone", name, sorted(names.values())) from None


def parse_label(text: str, flag: str) -> str:
    if not re.fullmatch(LABEL_NAME, text.strip()) or text.strip() == "__name__":
        raise InputError(f"{flag} takes the name of a label, such as pod, not {text!r}.")
    return text.strip()


def _parse_time(value: object, flag: str, zone: tzinfo | None, now: float) -> datetime:
    text = str(value).strip().upper()
    try:
        if text == "NOW":
            return datetime.fromtimestamp(now, zone or UTC)
        if re.fullmatch(r"\d{9,}(\.\d*)?", text):  # Grafana's links give milliseconds
            return datetime.fromtimestamp(float(text) / (1000 if float(text) > 1e11 else 1), zone or UTC)
        moment = datetime.fromisoformat(re.sub(r"\s*(UTC|GMT)$", "Z", text))
    except (ValueError, OverflowError, OSError):
        raise InputError(
            f"{flag} takes a time such as 2026-10-19T17:40, 2026-10-19T09:40:00Z or Unix seconds, not {str(value)!r}."
        ) from None
    if moment.tzinfo:
        return moment
    moment = moment.replace(tzinfo=zone or UTC)
    if moment.utcoffset() != moment.replace(fold=1).utcoffset():
        raise InputError(f"{flag} {value} falls in a change of the clocks in {zone}. Add its offset, such as +02:00.")
    return moment

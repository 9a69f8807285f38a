"""The tables of an observation: pools, replicas and queries."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from infermeter._model.observation import (
    OBSERVED_BREAKDOWNS,
    OBSERVED_DISTRIBUTIONS,
    OBSERVED_LEVELS,
    OBSERVED_TOTALS,
    Group,
    Observation,
)
from infermeter._model.result import Result
from infermeter._report.table import Cell, Column, Table, facts
from infermeter._report.wording import DASH, figure, mapping, number, plain, titled

_FIGURES = OBSERVED_TOTALS | OBSERVED_DISTRIBUTIONS | OBSERVED_LEVELS | OBSERVED_BREAKDOWNS
_BRIEF = (
    *("requests", "request_rps", "output_tps", "ttft_ms", "tpot_ms", "e2e_ms", "queue_ms", "input_tokens"),
    *("output_tokens", "running", "waiting", "kv_usage", "preemptions", "prefix_hit_rate", "spec_acceptance_rate"),
    *("gpu_util", "gpu_xid_errors", "finish_reasons"),
)
_REPLICA_COLUMNS = {
    "requests": Column("Requests"),
    "output_tps": Column("Output", "tok/s"),
    "ttft_ms.mean": Column("TTFT", "mean ms"),
    "tpot_ms.mean": Column("TPOT", "mean ms"),
    "waiting.max": Column("Waiting", "max"),
    "kv_usage.max": Column("KV", "max"),
}
_REPLICAS_IN_BRIEF, _POOLS_SIDE_BY_SIDE = 24, 12
_BUCKET_NOTE = "A dash means no data. A quantile is interpolated within its bucket, which is in brackets if known."
OBSERVED_DEFINITIONS = {
    "TTFT, TPOT, ITL, end to end": "As the engine's own histograms have them: without the network or any gateway.",
    "Queue, prefill and decode time": "Before a request is scheduled; reading its prompt; writing its reply.",
    "Counts and rates": "Increases of the engine's counters over the window. They are estimates.",
    "Running, waiting, KV cache": "Sampled levels. A pool's figure is that of one replica in it, not their sum.",
    "Prefix hits": "Prompt tokens found in the prefix cache / those looked up.",
    "Drafts accepted": "Speculated tokens that were kept / those drafted.",
    "Finish reasons": "Why the engine stopped a request. They do not say whether the client got its reply.",
}


def observation_tables(result: Result) -> Iterator[Table]:
    pools, replicas = result.pools, result.replicas
    if len(pools) <= _POOLS_SIDE_BY_SIDE:
        yield _side_by_side("Pools", pools, brief=True)
    else:
        yield from _listed("Pools", pools)
    yield from _listed("Replicas", replicas)
    for title, groups in (("pools", pools), ("replicas", replicas)):
        if len(groups) <= _POOLS_SIDE_BY_SIDE:
            yield _side_by_side(f"Every figure of the {title}", groups, brief=False)
    if observation := result.observation:
        declared = ((name, plain(value)) for name, value in observation.declared.items())
        yield facts("Declared, not verified", declared, brief=False)


def query_table(observation: Observation) -> Table:
    columns = [
        Column("Purpose", words=True),
        Column("PromQL", words=True),
        Column("Series"),
        Column("Error", words=True),
    ]
    rows: list[list[Cell]] = [
        [query.purpose, query.promql, number(query.series), query.error or ""] for query in observation.queries
    ]
    return Table("Queries", columns, rows, brief=False)


def _unit(key: str) -> str:
    return _FIGURES[key.partition(".")[0]][1]


def _listed(title: str, groups: Sequence[Group]) -> Iterator[Table]:
    """Of many groups, only the slowest are in the brief view."""
    if len(groups) <= _REPLICAS_IN_BRIEF:
        yield _one_to_a_row(title, groups, brief=True)
        return
    slowest = sorted(groups, key=lambda group: -(figure(group.metrics, "ttft_ms.mean") or 0))[:_REPLICAS_IN_BRIEF]
    yield _one_to_a_row(f"{title}: the {len(slowest)} of {len(groups):,} with the highest TTFT", slowest, brief=True)
    yield _one_to_a_row(f"All {len(groups):,} {title.lower()}", groups, brief=False)


def _one_to_a_row(title: str, groups: Sequence[Group], *, brief: bool) -> Table:
    pooled = len({group.pool for group in groups}) > 1
    rows: list[list[Cell]] = [
        [
            group.name,
            *([plain(group.pool)] * pooled),
            *(number(figure(group.metrics, key), _unit(key)) for key in _REPLICA_COLUMNS),
        ]
        for group in groups
    ]
    columns = [Column("Name", words=True), *([Column("Pool", words=True)] * pooled), *_REPLICA_COLUMNS.values()]
    return Table(title, columns, rows, brief=brief)


def _side_by_side(title: str, groups: Sequence[Group], *, brief: bool) -> Table:
    cells = [dict(_figures(group, brief)) for group in groups]
    order = {key: place for place, key in enumerate(_BRIEF if brief else ())}
    rows: list[list[Cell]] = []
    every = dict.fromkeys(row for found in cells for row in found)
    for key, label in sorted(every, key=lambda row: order.get(row[0], -1)):
        texts = [found.get((key, label), DASH) for found in cells]
        if set(texts) != {DASH} or key == "gpu_xid_errors":  # without its row, no data would read as no faults
            rows.append([label, *texts])
    columns = [Column("", words=True), *(Column(group.name) for group in groups)]
    return Table(title, columns, rows, note=_BUCKET_NOTE, brief=brief)


def _figures(group: Group, brief: bool) -> Iterator[tuple[tuple[str, str], str]]:
    """(key, row label) and the text of each figure."""
    about = {"Replicas": group.replicas, "Engine": group.engine, "Model": group.model, "GPU": group.gpu_model}
    yield from ((("", label), plain(value)) for label, value in about.items())
    for key, (label, unit) in _FIGURES.items():
        value = group.metrics.get(key)
        if brief and key not in _BRIEF:
            continue
        if key in OBSERVED_TOTALS:
            yield (key, titled(label, unit)), number(value, unit)
        elif key in OBSERVED_BREAKDOWNS:
            yield from (((key, f"{label}: {name}"), _breakdown(part)) for name, part in mapping(value).items())
        elif key in OBSERVED_LEVELS:
            both = [number(figure(group.metrics, f"{key}.{name}"), unit) for name in ("mean", "max")]
            yield (key, titled(f"{label} mean / max", unit)), " / ".join(both) if set(both) != {DASH} else DASH
        else:
            for name in ("mean", "p95") if brief else ("mean", "p50", "p95", "p99"):
                yield (key, titled(f"{label} {name}", unit)), _quantile(mapping(value), name, unit)


def _quantile(distribution: Mapping[str, Any], name: str, unit: str) -> str:
    text, bucket = number(distribution.get(name), unit), distribution.get(f"{name}_bucket")
    match bucket if text != DASH else None:
        case [int() | float() as low, None]:
            return f"{text} [over {low:,.7g}]"
        case [int() | float() as low, int() | float() as high]:
            return f"{text} [{low:,.7g}–{high:,.7g}]"
    return text


def _breakdown(part: object) -> str:
    if not isinstance(part, dict):
        return number(part)
    return ", ".join(f"{name.replace('_', ' ')} {number(value)}" for name, value in part.items() if value is not None)

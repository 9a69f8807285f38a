"""From what the user asked for to the requests themselves."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import structs

from infermeter._model.note import Note
from infermeter._model.request import Request, Workload
from infermeter._model.workload import WorkloadSpec
from infermeter._workloads.calibration import Calibration, calibrate
from infermeter._workloads.setting import make_setting
from infermeter._workloads.synthetic import Synthetic
from infermeter._workloads.tokenizer import vocabulary

__all__ = ["Calibration", "Source", "open_source"]


class Source:
    def __init__(self, spec: WorkloadSpec, api: str) -> None:
        self.spec, self.api, self.vocabulary = spec, api, vocabulary(spec.tokenizer)
        self.warnings: list[Note] = []

    def calibrate(self, count: Callable[[Request], int | None], seed: int) -> Calibration:
        return calibrate(self.vocabulary, count, seed)

    def workload(self, seed: int, calibration: Calibration, *, text: bool = True, warmups: int = 0) -> Workload:
        setting = make_setting(self.spec, self.api, self.vocabulary, calibration, seed, text=text)
        return Synthetic(structs.replace(setting, warmups=warmups))

    def describe(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self.spec)) | self.spec.label()

    def fit_context(self, max_tokens: int | None) -> "Source":
        return self


def open_source(spec: WorkloadSpec, api: str) -> Source:
    return Source(spec, api)

"""One job's folder, workers and measurements. However the job ends, what it measured is saved."""

import contextlib
import secrets
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from msgspec import structs

from infermeter._driver.crew import Crew
from infermeter._metrics.repeats import gather
from infermeter._model.errors import InfermeterError
from infermeter._model.note import Note
from infermeter._model.progress import Listener
from infermeter._model.result import Point, Result
from infermeter._model.spec import Measurement
from infermeter._model.units import parse_count
from infermeter._store.folder import ResultFolder
from infermeter._studies.outline import new_result


class Saved(NamedTuple):
    result: Result
    folder: ResultFolder


class Session:
    def __init__(self, job: str, arguments: Sequence[object], flags: Mapping[str, Any], listener: Listener) -> None:
        self.listener = listener
        self.seed = parse_count(flags["seed"], "--seed", zero=True) if "seed" in flags else secrets.randbelow(10**9)
        self.workers = parse_count(flags["workers"], "--workers") if flags.get("workers", "auto") != "auto" else None
        self.outline = new_result("measured", job, arguments, {**flags, "seed": self.seed}, seed=self.seed)
        self.outline = structs.replace(self.outline, complete=False)
        self.measured: list[tuple[Measurement, Point]] = []
        self.complete = True
        self.folder = ResultFolder.create(Path(flags["out"]) if "out" in flags else None, job)
        self.crew = Crew()
        self._begun = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.crew.close()
        self.folder.release_reserve()
        self.folder.discard_if_empty()

    def note(self, **sections: Any) -> None:
        """Set fields of the result, such as `target`."""
        self.outline = structs.replace(self.outline, **sections)

    def warn(self, *notes: Note) -> None:
        self.note(warnings=list(dict.fromkeys([*self.outline.warnings, *notes])))

    def begin(self) -> None:
        if not self._begun:
            self.folder.begin(self.outline)
            self._begun = True

    @contextlib.contextmanager
    def salvaging(self) -> Iterator[None]:
        """Once anything has been measured, an interruption or an error ends the block but not the job."""
        try:
            yield
        except KeyboardInterrupt:
            if not self.measured:
                raise
            self.complete = False
            self.warn(Note("interrupted", "The job was interrupted, so this result is partial."))
        except InfermeterError as error:
            if not self.measured:
                raise
            self.complete = False
            self.warn(Note("aborted", f"The job ended early, so this result is partial. {error}"))

    def finish(self, **sections: Any) -> Saved:
        """Save the result. By default its points are all that were measured."""
        sections.setdefault("points", gather([point for _, point in self.measured]))
        self.note(**{"complete": self.complete, **sections})
        try:
            self.folder.save(self.outline)
        except OSError as error:
            self.warn(Note("not_saved", f"The summary could not be saved in {self.folder.path}: {error.strerror}."))
        return Saved(self.outline, self.folder)

"""Dates and times in a trace, as programs and spreadsheets write them."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache

_EPOCH = datetime(1970, 1, 1)
_FORMS = ("%m/%d/%Y", "%d/%m/%Y", "%m-%d-%Y", "%d-%m-%Y", "%d.%m.%Y", "%Y/%m/%d", "%Y-%m-%d", "%Y.%m.%d")
_FORMS_BY_NAME = ("%d %b %Y", "%d-%b-%Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y")
_WRITTEN = re.compile(r"(.{5,20}?\d)[,T ]+(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s*([AP]M)?(?: UTC)?", re.IGNORECASE)


class Dates:
    """Reads one column. Only the distance from its first date counts, so the order of day and month rarely matters."""

    def __init__(self) -> None:
        self._first: str | None = None

    def seconds(self, text: str) -> float:
        """A ValueError says what is wrong with the text."""
        try:
            moment = datetime.fromisoformat(text.strip())
        except ValueError:
            return self._written(text.strip())
        return (moment - (_EPOCH.replace(tzinfo=UTC) if moment.tzinfo else _EPOCH)).total_seconds()

    def _written(self, text: str) -> float:
        if not (found := _WRITTEN.fullmatch(text)):
            raise ValueError("is neither a number nor a date and time such as 2024-05-10 18:15:46.68")
        day, hour, minute, second, half = found.groups()
        self._first = self._first or day
        hours = int(hour) % 12 + 12 * (half.upper() == "PM") if half else int(hour)
        return (
            _day(self._first, day) * 86400 + hours * 3600 + int(minute) * 60 + float((second or "0").replace(",", "."))
        )


@lru_cache(maxsize=64)
def _day(first: str, text: str) -> int:
    """Days since 1970; where day and month could be either way round, right only in relation to `first`."""
    start, own = _readings(first), _readings(text)
    distances = {own[order] - start[order] for order in own.keys() & start.keys()}
    if len(distances) != 1:
        raise ValueError("could be day/month or month/day. Write dates as 2024-05-10" if distances else "is no date")
    return next(iter(start.values())) + distances.pop()


def _readings(text: str) -> dict[str, int]:
    readings = {}
    for form in (*_FORMS, *_FORMS_BY_NAME):
        for spelt in (form, re.sub("%Y$", "%y", form)):
            with suppress(ValueError):
                readings[form] = (datetime.strptime(text, spelt) - _EPOCH).days
    return readings

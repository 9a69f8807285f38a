"""Where values fall on an axis, and which of them get a tick."""

import math
from collections.abc import Sequence

from infermeter._report.chart import Axis

_LOG_FROM = 15  # the ratio of the highest value to the lowest
_TICKS = 6
_LEAST_SHARE = 0.05  # or a cache that is 0.03% full would look full


class Scale:
    def __init__(self, axis: Axis, values: Sequence[float]) -> None:
        low, high = axis.extent or (min(values), max(values))
        high = max(high, _LEAST_SHARE) if axis.unit == "share" else high
        self.log = axis.may_log and low > 0 and high / low > _LOG_FROM
        if self.log:
            ticks = _log_ticks(low, high, values)
            low, high = min(low, ticks[0]) / 1.12, max(high, ticks[-1]) * 1.12
        else:
            low = min(low, 0) if axis.from_zero and not axis.extent else low
            high = high if high - low > abs(low) * 1e-9 else low + (abs(low) or 1)
            step = _round_step((high - low) / (_TICKS if high < 1000 else _TICKS - 1))
            if step < 1 and not axis.unit and all(float(value).is_integer() for value in values):
                step = 1
            if not axis.extent:
                low, high = math.floor(low / step - 0.2 * (low > step)) * step, high + 0.06 * (high - low)
            ticks = [step * at for at in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]
        self._low, self._high = (math.log(low), math.log(high)) if self.log else (low, high)
        self.ticks = [(tick, _tick_text(tick, axis.unit, high)) for tick in ticks] if axis.ticks is None else axis.ticks

    def __call__(self, value: float) -> float:
        """From 0 to 1."""
        place = math.log(max(value, 1e-300)) if self.log else value
        return min(max((place - self._low) / (self._high - self._low), 0), 1)


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least * (1 - 1e-9))


def _log_ticks(low: float, high: float, values: Sequence[float]) -> list[float]:
    """Powers of two where most values are such, as load levels tend to be; else round decimal numbers."""
    if sum(value >= 1 and math.log2(value).is_integer() for value in values) > len(values) / 2:
        ticks = [2.0**power for power in range(math.ceil(math.log2(low)), math.floor(math.log2(high)) + 1)]
    else:
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        factors = (1, 2, 5) if high / low < 120 else (1, 3) if high / low < 1500 else (1,)
        ticks = [
            tick for power in powers for factor in factors if low / 1.5 <= (tick := factor * 10.0**power) <= high * 1.5
        ]
    return ticks[:: math.ceil(len(ticks) / 8)]


def _tick_text(value: float, unit: str, highest: float) -> str:
    if unit == "share":
        return f"{100 * value:z.6g}%"
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if highest >= 10_000 and abs(value) >= size:
            return f"{value / size:.6g}{suffix}"
    return f"{value:z,.6g}"

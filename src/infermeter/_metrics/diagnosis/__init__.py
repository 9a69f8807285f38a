"""Says in words where throughput stops growing and why, as far as the points give evidence."""

from infermeter._metrics.diagnosis.curve import mark_knees, quota_share
from infermeter._metrics.diagnosis.findings import causes, diagnose

__all__ = ["causes", "diagnose", "mark_knees", "quota_share"]

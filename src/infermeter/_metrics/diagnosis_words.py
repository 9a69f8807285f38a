from infermeter._metrics.diagnosis.words import label, rate_key, throughput
from infermeter._model.phrases import brief

__all__ = ["brief", "label", "rate_key", "throughput"]

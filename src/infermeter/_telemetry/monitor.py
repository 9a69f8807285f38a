from infermeter._telemetry.under_load.monitor import Monitor

__all__ = ["Monitor"]

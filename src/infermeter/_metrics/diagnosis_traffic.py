from infermeter._metrics.foreign_traffic import foreign_traffic

__all__ = ["foreign_traffic"]

from tests.apis.conftest import command

__all__ = ["command"]

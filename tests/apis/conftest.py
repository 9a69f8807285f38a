import pytest

from infermeter._cli.invoke import invoke
from tests.conftest import Ran


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """As `cli`, but in this process, which saves starting Python."""
    monkeypatch.chdir(tmp_path)

    def run(name, *words):
        return Ran(invoke(name, list(map(str, words))), *capsys.readouterr())

    return run

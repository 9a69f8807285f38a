"""Parses one command's flags, runs it, and turns errors into messages and exit statuses."""

import importlib
import itertools
import re
import sys

from cyclopts import App, CycloptsError, Parameter

from infermeter._cli.config import with_config
from infermeter._model import secrets
from infermeter._model.errors import InfermeterError, InputError, unknown

_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def command_app(name: str) -> App:
    module = importlib.import_module(f"infermeter._cli.{'import_' if name == 'import' else name.replace('-', '_')}")
    return App(
        name=name,
        default_command=module.main,
        default_parameter=Parameter(negative=()),
        version_flags=(),
        help_format="plaintext",
        result_action="return_value",
    )


def invoke(name: str, words: list[str], known: list[str]) -> int:
    _remember_secrets([name, *words])
    try:
        if name not in known:
            raise unknown("command", name, known)
        app = command_app(name)
        root = App(name="infermeter", version_flags=(), result_action="return_value")
        root.command(app)
        try:
            return int(root([name, *with_config(app, words)], print_error=False, exit_on_error=False) or 0)
        except CycloptsError as error:
            raise InputError(f"{error}\nSee: infermeter {name} --help") from None
    except InfermeterError as error:
        print(f"Error: {_CONTROLS.sub(' ', secrets.scrub(str(error)))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1


def _remember_secrets(words: list[str]) -> None:
    """Before parsing, since an error about a misspelt flag may quote its value."""
    for before, word in itertools.pairwise(["", *words]):
        flag, value = word.split("=", 1) if word.startswith("-") and "=" in word else (before, word)
        secrets.public_url(value)
        if re.fullmatch(r"-.*(key|token|password)", flag) and not value.startswith("--"):
            secrets.remember(value)
        elif re.fullmatch(r"-H|--headers?", flag):
            name, _, rest = value.replace("=", ":", value.count(":") == 0).partition(":")
            secrets.remember_named(name, rest.strip())

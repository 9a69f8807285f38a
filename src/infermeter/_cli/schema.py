import json

from infermeter._cli.config import schema
from infermeter._cli.invoke import command_app


def main(command: str = "run", /) -> int:
    """Print the JSON schema of a command's --config file.

    Parameters
    ----------
    command:
        Whose flags.
    """
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": f"infermeter {command} --config"}
    print(json.dumps(head | schema(command_app(command)), indent=1, ensure_ascii=False))
    return 0

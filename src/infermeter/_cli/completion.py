from typing import Literal

from infermeter._cli.invoke import root_app
from infermeter._cli.main import COMMANDS


def main(shell: Literal["bash", "zsh", "fish"], /) -> int:
    """Print a completion script. For bash, put this into ~/.bashrc: source <(infermeter completion bash)

    Parameters
    ----------
    shell:
        bash, zsh or fish.
    """
    print(root_app(*COMMANDS).generate_completion(shell=shell))
    return 0

"""--config: a YAML file that stands for a command's flags."""

from cyclopts import App


def with_config(app: App, words: list[str]) -> list[str]:
    return words

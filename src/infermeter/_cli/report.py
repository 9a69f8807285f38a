"""The `report` command."""

import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from infermeter._model.errors import InputError


def main(
    results: Annotated[list[Path], Parameter(name="RESULT", negative="")],
    /,
    *,
    html: Path | None = None,
    json: Annotated[bool, Parameter(negative="")] = False,
) -> int:
    """Show results again. A run that crashed is rebuilt from its records.

    Parameters
    ----------
    results
        A result's folder, or its result.json. Several are overlaid in the HTML file, and two are compared.
    html
        Write one HTML file that works offline, in place of the tables.
    json
        Print the result document; for several results, a list of them.
    """
    from infermeter._report.terminal import show, show_warnings
    from infermeter._store.folder import load_result, to_json

    if html and html.exists() and html.suffix.lower() not in (".html", ".htm") and not html.is_char_device():
        raise InputError(f"--html {html} exists and is not an HTML file. Name a file such as report.html.")
    loaded, labels = [load_result(path) for path in results], _labels(results)
    if html:
        from infermeter._report.html import write_html
        from infermeter._studies.compare import compare

        paired = len(loaded) == 2 and all(result.points for result in loaded)
        comparison = compare(loaded[0], loaded[1], names=(labels[0], labels[1])) if paired else None
        try:
            html.parent.mkdir(parents=True, exist_ok=True)
            write_html(loaded, html, comparison, labels)
        except OSError as error:
            raise InputError(f"--html {html} cannot be written: {error.strerror}. Name another place.") from None
        print(f"Wrote {html}", file=sys.stderr)
    if json:
        documents = [result.to_dict() for result in loaded]
        sys.stdout.buffer.write(to_json(documents[0] if len(loaded) == 1 else documents))
    for place, result in enumerate(loaded):
        if not html and not json:
            show(result, title=labels[place] if len(loaded) > 1 else "")
        show_warnings(result)
    return 0


def _labels(paths: list[Path]) -> list[str]:
    """The folders' names; the paths as given where two names are alike."""
    names = [(path.absolute().parent if path.name == "result.json" else path.resolve()).name for path in paths]
    return names if len(set(names)) == len(names) else list(map(str, paths))

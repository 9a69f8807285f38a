"""One file from the Hugging Face Hub, fetched only where the user named it."""

from pathlib import Path

from infermeter._model import secrets
from infermeter._model.errors import InputError


def download(repository: str, file: str, kind: str, context: str, revision: str | None = None) -> Path:
    import httpx  # both are slow to import
    import huggingface_hub

    secrets.remember(huggingface_hub.get_token() or "")
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file, repo_type=kind, revision=revision))
    except (OSError, ValueError, httpx.HTTPError) as error:
        reason = secrets.scrub(" ".join(str(error).split())).partition(". ")[0][:200]
        raise InputError(
            f"{context}, and {file} of the Hugging Face {kind} {repository} could not be fetched ({reason}). "
            "Check the name, set HF_TOKEN for a gated one, or give a local file."
        ) from None


def local_path(name: str, flag: str) -> Path:
    """A local file as it is; hf://datasets/OWNER/NAME[@REVISION]/FILE through the Hub's cache."""
    if not name.startswith("hf:"):
        return Path(name).expanduser()
    parts = name.removeprefix("hf:").lstrip("/").removeprefix("datasets/").split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise InputError(f"{flag} {name} names no file. Write it as hf://datasets/OWNER/NAME/FILE.")
    repository, _, revision = parts[1].partition("@")
    return download(f"{parts[0]}/{repository}", parts[2], "dataset", f"{flag} is on the Hub", revision or None)

"""One file from the Hugging Face Hub, fetched only where the user named it."""

from os.path import expanduser
from pathlib import Path

from infermeter._model import secrets
from infermeter._model.errors import InputError


def download(repository: str, file: str, kind: str, context: str, revision: str | None = None) -> Path:
    """`kind` is model or dataset; `context` opens the message if it fails."""
    import huggingface_hub  # slow to import

    secrets.remember(huggingface_hub.get_token() or "")
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file, repo_type=kind, revision=revision))
    except Exception as error:  # its own errors, its HTTP client's and the disk's have no common base
        cause = secrets.scrub(_cause(error, file, revision))
        raise InputError(f"{context}, and the Hugging Face {kind} {repository} {cause}") from None


def _cause(error: Exception, file: str, revision: str | None) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return "is gated. Accept its terms on the Hub, and set HF_TOKEN to a token of that account."
    if isinstance(error, errors.RepositoryNotFoundError):
        return "does not exist, or is private. Check the name, or set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"has no revision {revision}. Check the name after the @."
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"has no file {file}. Check its list of files on the Hub, or give a local file."
    reason = " ".join(str(error.__cause__ or error).split()).partition(". ")[0][:200].rstrip(".")
    return f"could not be fetched ({reason}). Check the connection, HF_ENDPOINT and HF_TOKEN, or give a local file."


def local_path(name: str, flag: str) -> Path:
    """A local file as it is; hf://datasets/OWNER/NAME[@REVISION]/FILE through the Hub's cache."""
    if not name.startswith("hf:"):
        return Path(expanduser(name))
    from huggingface_hub import parse_hf_uri

    advice = "Write it as hf://datasets/OWNER/NAME/FILE."
    try:
        uri = parse_hf_uri(name)
    except ValueError:
        raise InputError(f"{flag} {name} is no address on the Hub. {advice}") from None
    if uri.type != "dataset" or not uri.path_in_repo:
        raise InputError(f"{flag} {name} names no file of a dataset. {advice}")
    return download(uri.id, uri.path_in_repo, "dataset", f"{flag} is on the Hub", uri.revision)

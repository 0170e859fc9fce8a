"""Fetch a task's files from the Hugging Face hub, or from its cache."""

from pathlib import Path

from alignment_lab.errors import LabError
from alignment_lab.questions.definition import Hub

TIMEOUT_SECONDS = 10


def fetch(task: str, hub: Hub, name: str) -> Path:
    """Download one file of the data set. The revision is a commit, so a cached file needs no network."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(hub.repo, name, repo_type="dataset", revision=hub.revision)
        if isinstance(cached, str):
            return Path(cached)
        # A download retries for a long time, so one request first shows whether the hub answers.
        url = hf_hub_url(hub.repo, name, repo_type="dataset", revision=hub.revision)
        get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS)
        return Path(hf_hub_download(hub.repo, name, repo_type="dataset", revision=hub.revision))
    except Exception as error:  # The hub's client passes on the errors of whichever HTTP library it uses.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise LabError(
            f"Task '{task}' could not get {name} of {hub.repo} from the Hugging Face hub ({cause}). "
            f"Check the connection, or give a folder of the publisher's files with --data DIR "
            f"(in a recipe: eval.data.{task}=DIR)."
        ) from error

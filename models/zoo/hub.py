"""Trained weights from Hugging Face."""

import os
import re
from pathlib import Path

from npubench.errors import InputError
from npubench.files import digest_file
from npubench.models.zoo.weights import StoredWeights
from npubench.storage import cannot_write, is_refused_write

_FILE = "model.safetensors"


def download_weights(repository: str) -> StoredWeights:
    """Fetch a classifier's trained weights from Hugging Face."""
    # huggingface_hub reads this when it is imported.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import constants, hf_hub_download
    from safetensors.numpy import load_file

    try:
        path = Path(hf_hub_download(repository, _FILE))
        # The hub's cache names a large file by its SHA-256, but never reads it again to check.
        blob = path.resolve().name
        if re.fullmatch("[0-9a-f]{64}", blob) and digest_file(path) != blob:
            path = Path(hf_hub_download(repository, _FILE, force_download=True))
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and is_refused_write(error):
            raise cannot_write(
                Path(constants.HF_HUB_CACHE), error, "Set HF_HOME to another folder."
            ) from error
        raise InputError(
            f"Cannot download {repository} from Hugging Face ({type(error).__name__}). "
            "Run once with a network and without HF_HUB_OFFLINE, or point HF_HOME at a cache that has them."
        ) from error
    return StoredWeights(load_file(path))

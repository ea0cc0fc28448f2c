"""Trained weights from Hugging Face."""

import os

from npubench.errors import InputError
from npubench.models.zoo.weights import StoredWeights


def download_weights(repository: str) -> StoredWeights:
    # huggingface_hub reads this when it is imported.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    try:
        path = hf_hub_download(repository, "model.safetensors")
    except OSError as error:
        raise InputError(
            f"Cannot download {repository} from Hugging Face ({type(error).__name__}). "
            "Run once with a network and without HF_HUB_OFFLINE, or point HF_HOME at a cache that has them."
        ) from error
    return StoredWeights(load_file(path))

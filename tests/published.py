"""Published weights, for the tests that need them."""

import pytest


def require_model(name):
    """Skip unless the model is in the cache or can be downloaded. One request decides, where loading would retry."""
    pytest.importorskip("transformers")
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    if not isinstance(try_to_load_from_cache(name, "model.safetensors"), str):
        try:
            get_hf_file_metadata(hf_hub_url(name, "model.safetensors"), timeout=30)
        except Exception as error:  # Each release of the client has its own HTTP library, and so its own errors.
            pytest.skip(f"{name} is not cached and cannot be downloaded: {error!r:.200}")

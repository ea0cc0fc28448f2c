import pytest


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NPUBENCH_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("NPUBENCH_CACHE_MB", raising=False)
        yield

import pytest


@pytest.fixture(autouse=True)
def _private_tuning_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("MOE4_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))

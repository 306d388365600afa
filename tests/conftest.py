from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from offline import stay_local

stay_local()
pytest.register_assert_rewrite("contract")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def samples():
    """Public sample files, which lie beside a checkout and are no part of it."""
    folder = Path(__file__).parents[2] / "shared/data"
    if not folder.is_dir():
        pytest.skip(f"the public sample files are not at {folder}")
    return folder

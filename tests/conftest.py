import gc
import signal

import pytest
import threadpoolctl
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("helpers")

# A shell starts a background job with SIGINT ignored. Child processes inherit that, and some tests interrupt a run.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Collect garbage as rarely as the command does."""
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True, scope="module")
def _limit_to_one_thread():
    """The pytest-xdist workers already use every core. The module scope covers the shared fixtures too."""
    with pytest.MonkeyPatch.context() as monkeypatch, threadpoolctl.threadpool_limits(1):
        monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
        yield

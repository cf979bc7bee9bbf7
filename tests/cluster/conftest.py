import pytest

from moeserve.bench.chaos_traffic import write_model
from tests.services import ray_cluster  # noqa: F401


@pytest.fixture(scope="session")
def traffic_model(tmp_path_factory):
    """The folder that `tests.services.traffic` makes requests for."""
    folder = tmp_path_factory.mktemp("model")
    write_model(folder)
    return folder

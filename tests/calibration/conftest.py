import pytest
from threadpoolctl import threadpool_limits


@pytest.fixture(autouse=True)
def one_thread():
    """As in the pipeline. On a busy machine, BLAS threads spend minutes waiting for each other."""
    with threadpool_limits(1):
        yield

"""A pytest plugin that keeps one check's faults from reaching the next."""

import pytest
import stand_in


@pytest.fixture(autouse=True)
def healthy_device():
    yield
    stand_in.clear_faults()

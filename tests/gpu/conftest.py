import pytest
from emulated_gpu import emulated_gpu


@pytest.fixture
def card():
    """The emulated card, for tests that set its memory or read its counters."""
    with emulated_gpu() as emulated:
        yield emulated


@pytest.fixture
def gpu(request, device):
    """The machine's own GPU under `pytest --device cuda`, and otherwise the emulated one."""
    if device == "cpu":
        request.getfixturevalue("card")

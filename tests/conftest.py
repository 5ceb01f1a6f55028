import pytest

import fieldflow as ff


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where flows are trained and sampled")


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


@pytest.fixture(scope="session")
def tilted_chain():
    return ff.Phi4Chain(sites=64, b=0.01)


@pytest.fixture(scope="session")
def chain_flow(tilted_chain, device):
    return ff.train(tilted_chain, steps=400, seed=0, device=device)

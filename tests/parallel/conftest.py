"""A test that takes ``world`` runs in every process of a world, which lives as long as the session."""

import pytest

from tests.parallel.world import World


@pytest.fixture(scope="session", params=[2, 3], ids="{} ranks".format)
def world(request, tmp_path_factory):
    world = World(request.param, lambda: tmp_path_factory.mktemp("world") / "store")
    yield world
    world.stop()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "world" not in pyfuncitem.fixturenames:
        return None
    pyfuncitem.funcargs["world"].run(pyfuncitem.obj, pyfuncitem.funcargs)
    return True

import pytest

from npubench.bench.vendor_tools.programs.simulators import Simulators

from support.ascend import build_om, scaling


@pytest.fixture(scope="session")
def om(tmp_path_factory):
    return build_om(scaling(), tmp_path_factory.mktemp("om") / "double")


@pytest.fixture
def sim(request):
    """Fresh chips, without the fixture's warnings about what these tests leave unreleased."""
    with Simulators(getattr(request, "param", None)) as simulators:
        simulators.runtime.threads = 1
        yield simulators

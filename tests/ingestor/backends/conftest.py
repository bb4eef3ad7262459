import pytest

from ingestor.backends import find_target


@pytest.fixture(params=["cpu", "sm_90", "gfx942"])
def target(request):
    if compiler := {"sm_90": "nvrtc", "gfx942": "hiprtc"}.get(request.param):
        request.getfixturevalue(compiler)
    return find_target(request.param)

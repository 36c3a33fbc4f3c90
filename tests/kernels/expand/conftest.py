import pytest


@pytest.fixture(params=[6, pytest.param(24, marks=pytest.mark.slow)])
def examples(request, back_end):
    """How many a property gets. The rules are the same for all back ends, and the emulator is slow."""
    if back_end == "emulated" and request.param > 6:
        pytest.skip("the other back ends take the long run")
    return request.param

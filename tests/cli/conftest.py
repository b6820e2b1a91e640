import pytest


@pytest.fixture(autouse=True)
def skip_rendering(blank_figures):
    """Rendering its plots is a quarter of a small run."""

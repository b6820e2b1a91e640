import pytest

from tests.hypernet.pointer.models import create_pointer_model


@pytest.fixture(scope="session")
def model(base_directory):
    return create_pointer_model(base_directory)

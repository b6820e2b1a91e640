from tests.serve.conftest import ids, no_key, served, tiny  # noqa: F401 (fixtures)

from tests.app.conftest import plain_environment, project  # noqa: F401

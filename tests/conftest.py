import pytest
from hypothesis import settings
from typer.testing import CliRunner

from monai_unc.cli import app

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def cli():
    """Runs ``monai-unc`` in this process, checks its exit code, and returns what it printed."""

    def invoke(*words, code=0):
        result = CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    return invoke

"""Running the command line in this process."""

import json

import pytest
from typer.testing import CliRunner

from feedline.cli import app


def run(*arguments, status=0):
    result = CliRunner().invoke(
        app, list(map(str, arguments)), catch_exceptions=False, env={"COLUMNS": "100"}
    )
    assert result.exit_code == status, result.output
    return result


def report(*arguments, status=0):
    def refuse(constant):
        pytest.fail(f"{constant} is not JSON")

    return json.loads(run(*arguments, "--json", status=status).stdout, parse_constant=refuse)

import os

import pytest

from turnwright.cli import main


@pytest.fixture(autouse=True)
def cleared_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("TURNWRIGHT_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def run_cli(capsys):
    """Return a function that runs the CLI in this process and returns its status, stdout and stderr."""

    def run_main(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run_main


@pytest.fixture
def write_input(tmp_path):
    def write_file(text, name="input"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write_file

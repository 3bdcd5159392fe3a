import pytest

from turnwright.backends.backend import StartupInfo
from turnwright.cli import build_parser
from turnwright.cli.serve import read_worker_config
from turnwright.server.launch import print_startup_info
from turnwright.server.logs import output


@pytest.mark.parametrize(
    ("host", "flags", "warns"),
    [
        ("127.0.0.1", [], False),
        ("::1", [], False),
        ("0.0.0.0", [], True),
        ("::", [], True),
        ("0.0.0.0", ["--api-key", "k"], False),
    ],
)
def test_startup_warns_for_non_loopback_host_without_api_key(capfd, host, flags, warns):
    output.start()
    print_startup_info(
        read_worker_config(build_parser().parse_args(["serve", "--host", host, *flags])),
        [StartupInfo({}, ())],
    )
    output.flush()
    printed, errors = capfd.readouterr()
    assert ("Set --api-key" in errors) == warns
    assert (f"[{host}]:8000" if ":" in host else f"{host}:8000") in printed

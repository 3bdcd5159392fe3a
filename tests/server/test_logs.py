import json
import logging
import sys

import pytest

from turnwright.server.logs import LineFormatter

FORGED = 'a\n2030-01-01 info request status=200\r\x1b[2J\u2028\x85"'


def build_log_record(message, error=None, **extra):
    return logging.makeLogRecord(
        {"name": "x", "levelname": "INFO", "msg": message, "exc_info": error} | extra
    )


@pytest.mark.parametrize("as_json", [False, True])
def test_formatter_escapes_newlines_and_control_characters(as_json):
    line = LineFormatter(as_json).format(
        build_log_record("request", fields={"id": FORGED, "faults": {FORGED: 1}})
    )
    assert line.isascii()
    assert line.isprintable()


def test_text_formatter_quotes_only_values_with_special_characters():
    line = LineFormatter(False).format(
        build_log_record("request", fields={"route": "/v1/models", "text": "a b=c", "n": 2})
    )
    assert line.split(" ", 1)[1] == 'info request route=/v1/models text="a b=c" n=2'


def test_formatter_logs_exception_type_and_stack_without_message():
    try:
        raise ValueError("the private prompt")
    except ValueError:
        entry = json.loads(
            LineFormatter(True).format(build_log_record("Failed\nfuture: the private prompt", sys.exc_info()))
        )
    assert (entry["text"], entry["error"]) == ("Failed", "ValueError")
    assert entry["stack"][0].startswith(__file__)
    assert "private" not in str(entry)

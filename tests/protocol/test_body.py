import json

import pytest

from turnwright.protocol import limits
from turnwright.protocol.body import decode_body
from turnwright.types.errors import RequestError


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (rb'{"a": "cut \ud83d"}', "cut \ufffd"),
        (rb'{"a": "\ude00 cut"}', "\ufffd cut"),
        (rb'{"a": "\ud83d\ud83d\ude00\u0041"}', "\ufffd😀A"),
        (b'{"a": "cut \xed\xa0\xbd"}', "cut \ufffd"),
        (b'{"a": "\xed\xa0\xbd\xed\xb8\x80"}', "😀"),
        (rb'{"a": "\\ud83d \ud83d"}', "\\ud83d \ufffd"),
        (b'\xef\xbb\xbf{\r\n"a": "b"\r\n}\r\n', "b"),
        ('{"a": "é"}'.encode("utf-16"), "é"),
    ],
)
def test_decode_body_normalizes_surrogates_and_encodings(data, text):
    assert decode_body(data) == {"a": text}


def test_decode_body_with_lone_surrogate_preserves_other_values():
    body = {"z": [1.0, 1e-07, 10**40, None], "a": {"y": True}}
    data = json.dumps(body | {"\udc00": 0}).encode()
    assert repr(decode_body(data)) == repr(body | {"\ufffd": 0})


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"a": 1,\n"b"}', "line 2 column 4"),
        (b'{"a": 1,\n}', "trailing comma .* line 1 column 8"),
        (b"[]", "must be a JSON object"),
        (b"null", "must be a JSON object"),
        (b'{"a": "\xe9"}', "UTF-8"),
        (b'{"\xe9": 1}', "UTF-8"),
        (b'{"a": NaN}', "NaN"),
        (b'{"a": -Infinity}', "Infinity"),
        (b'{"a": 1e999}', "too large"),
        pytest.param(b'{"a": %b}' % (b"9" * 100_000), "too large", id="digits"),
        pytest.param(b"[" * 100_000, "nested", id="brackets"),
        pytest.param(b'{"\\ud800":' * 100_000, "nested", id="brackets after a surrogate"),
        pytest.param(b'{"a": [%b0]}' % (b"0," * limits.MAX_JSON_VALUES), "commas and brackets", id="values"),
    ],
)
def test_decode_body_rejects_malformed_json_with_cause(data, cause):
    with pytest.raises(RequestError, match=cause):
        decode_body(data)


def test_decode_body_enforces_nesting_limit():
    def build_nested_body(depth):
        return b'{"a":' * (depth - 1) + b"[]" + b"}" * (depth - 1)

    assert decode_body(build_nested_body(limits.MAX_NESTING_DEPTH))
    with pytest.raises(RequestError, match=f"{limits.MAX_NESTING_DEPTH} levels"):
        decode_body(build_nested_body(limits.MAX_NESTING_DEPTH + 1))

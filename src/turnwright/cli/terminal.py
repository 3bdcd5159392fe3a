"""Escaping of untrusted text for terminal output."""

import re

# C0 and C1 control characters except tab and newline, line separators, bidi controls and surrogates.
_UNSAFE_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_for_terminal(text: str) -> str:
    """Return `text` with terminal control characters as JSON escapes, so that valid JSON stays valid."""
    return _UNSAFE_CHARACTER.sub(lambda match: f"\\u{ord(match[0]):04x}", text)

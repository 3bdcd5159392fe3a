"""The inspector's token: from the environment, or random if there is a terminal to show it on."""

import os
import re
import secrets
import sys

from turnwright.cli.flags import CLIENT_KEY
from turnwright.server.options import InspectorOptions
from turnwright.types.errors import SetupError

TOKEN_VARIABLE = "TURNWRIGHT_INSPECTOR_TOKEN"

_HEADER_VALUE = re.compile(r"[!-~]+")


def read_inspector_options() -> InspectorOptions | None:
    """Return the options that turn the inspector on, or None if it stays off.

    The variable is removed from the environment, so that no engine or agent inherits it. Call this once.
    """
    token = os.environ.pop(TOKEN_VARIABLE, "").strip()
    if not token:
        return InspectorOptions(secrets.token_urlsafe(24), is_generated=True) if sys.stderr.isatty() else None
    if token.lower() == "off":
        return None
    if not (CLIENT_KEY.try_parse(token) and _HEADER_VALUE.fullmatch(token)):
        raise SetupError(
            f'{TOKEN_VARIABLE} must be "off" or a secret of printable ASCII without spaces, and not an '
            'unexpanded variable or a word such as "true". Try the output of `openssl rand -hex 16`.'
        )
    return InspectorOptions(token)

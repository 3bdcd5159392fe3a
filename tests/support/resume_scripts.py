"""Scripts for a model that generates an invalid output, and then the correct continuation when resumed."""

import re

from tests.support.scripted import encode_output_text


def get_continuation(prefix, intended):
    """Return the rest of `intended` if it starts with `prefix`, ignoring whitespace, and otherwise None."""
    if intended.startswith(prefix):
        return intended[len(prefix) :]
    visible = [match.end() for match in re.finditer(r"\S", intended)]
    compact_prefix = "".join(prefix.split())
    if not "".join(intended.split()).startswith(compact_prefix):
        return None
    rest = intended[visible[len(compact_prefix) - 1] :] if compact_prefix else intended
    return rest.removeprefix(prefix[len(prefix.rstrip()) :])


def script_error_then_fix(first, intended, otherwise=""):
    """Return a script that generates `first` (text or token ids), and continues `intended` when resumed.

    It generates `otherwise` if the resume kept text that is not a prefix of `intended`.
    """
    prompt = []

    def generate_output(request):
        if not request.number:
            prompt[:] = request.ids
            return first if isinstance(first, list) else encode_output_text(request.vocabulary, first)
        rest = get_continuation(request.vocabulary.decode(request.ids[len(prompt) :]), intended)
        return otherwise if rest is None else rest

    return generate_output

"""Test helpers that build and compile a request's grammar."""

from tests.support.turns import get_model
from turnwright.grammar.build import build_grammar
from turnwright.grammar.spec import GrammarSpec, InContent
from turnwright.protocol.chat_completions import read_request
from turnwright.types.generation import EngineCapabilities
from turnwright.types.request import ResponseFormat
from turnwright.types.syntax import Keywords


def build_family_grammar(name, spec, position):
    return build_grammar(get_model(name).format.syntax, get_model(name).vocabulary, spec, position)


def build_response_format_grammar(schema, name="tiny"):
    """Return the grammar for JSON content whose response format is `schema`."""
    return build_family_grammar(
        name, GrammarSpec(response_format=ResponseFormat("json_schema", schema)), InContent()
    )


def get_first_engine_rule(name, body, **settings):
    """Return the grammar rule of the first engine request for `body`."""
    loaded = get_model(name, **settings)
    [turn] = loaded.create_turns(
        loaded.encode_prompt(read_request(body)), EngineCapabilities(kind="scripted")
    )
    return turn.start_attempt().request.rule


def compile_rule(compiler, rule, name="tiny"):
    return compiler(rule, get_model(name).vocabulary, get_model(name).stop_ids)


def list_end_marker_texts(name):
    """Return the marker texts that end free text in the format `name`, for a random walk to insert."""
    syntax = get_model(name).format.syntax
    call, form = syntax.call, syntax.call.arguments[0]
    start_marker = (syntax.section.open if syntax.section else call.open).split()[0]
    phrases = ["".join(start_marker.partition(">")[:2])]
    if hasattr(form, "type_words"):
        phrases += [form.close + call.close, form.close + form.open]
    if isinstance(form, Keywords):
        phrases.append("'")
    if syntax.reasoning and all(
        isinstance(p, str) for p in get_model(name).vocabulary.split(syntax.reasoning.close)
    ):
        phrases.append(syntax.reasoning.close)
    return [phrase.partition("{name}")[0].partition("{key}")[0] for phrase in phrases]

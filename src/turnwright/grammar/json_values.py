"""Grammar rules for the values of a simplified schema, serialized as JSON."""

import json
from collections.abc import Sequence
from functools import lru_cache

from msgspec import Struct

from turnwright.grammar.budget import GrammarBudget
from turnwright.grammar.containers import (
    MemberRule,
    MemberRuleBuilder,
    build_items_rule,
    build_undeclared_key_rule,
    simplify_open_array,
    simplify_open_object,
)
from turnwright.grammar.numbers import build_number_rule
from turnwright.grammar.rules import (
    ANY_CHARACTER,
    EMPTY,
    RuleDefinitions,
    make_choice,
    make_optional,
    make_repeat,
    make_sequence,
    match_any_of,
    match_none_of,
    subtract_characters,
)
from turnwright.grammar.value_types import (
    ArrayType,
    ConstantType,
    NumberType,
    ObjectType,
    SimplifiedSchema,
    StringType,
    ValueType,
)
from turnwright.types.grammar_ast import (
    AlternationRule,
    CharacterClass,
    LiteralRule,
    RepeatRule,
    Rule,
    SequenceRule,
    TerminalRule,
)
from turnwright.types.partial_json import OpenObject, PartialJsonState

_ESCAPE_LETTERS = {"\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_HEX = match_any_of("0123456789abcdefABCDEF")
# One space, or a line feed with indentation. Unbounded whitespace would let a weak model loop.
_WHITESPACE = TerminalRule(
    make_choice((LiteralRule(" "), make_sequence(LiteralRule("\n"), make_repeat(match_any_of(" \t"), 0, 24))))
)


class QuoteStyle(Struct, frozen=True):
    """The quote character and escape rules of one string syntax."""

    must_escape: str
    short_escapes: str  # characters with a two-character escape sequence
    quote: str

    def build_string_suffix(self, characters: Rule | None = None) -> Rule:
        """Return the rule for a string after its opening quote. `characters` constrains its content."""
        return make_sequence(_escape_string_rule(characters or _ANY_TEXT, self), LiteralRule(self.quote))


_JSON = QuoteStyle('"\\' + "".join(map(chr, range(32))), '"\\/\b\f\n\r\t', '"')
_ANY_TEXT = make_repeat(ANY_CHARACTER, in_string=True)


@lru_cache(256)
def _build_escaped_character(allowed: CharacterClass, quote_style: QuoteStyle) -> Rule:
    """Return the rule for one character of `allowed`, escaped where the quote style requires it."""

    def is_allowed(character: str) -> bool:
        return any(low <= ord(character) <= high for low, high in allowed.ranges)

    plain = subtract_characters(allowed, match_any_of(quote_style.must_escape))
    options: list[Rule] = [plain] if plain.ranges else []
    letters = [_ESCAPE_LETTERS.get(short, short) for short in quote_style.short_escapes if is_allowed(short)]
    if letters and letters != ["/"]:
        options.append(make_sequence(LiteralRule("\\"), match_any_of(letters)))
    if allowed == ANY_CHARACTER:
        # Surrogate escapes are valid only as a pair, which counts as one character.
        options += (
            make_sequence(
                LiteralRule("\\u"), subtract_characters(_HEX, match_any_of("dD")), _HEX, _HEX, _HEX
            ),
            make_sequence(LiteralRule("\\u"), match_any_of("dD"), match_any_of("01234567"), _HEX, _HEX),
            make_sequence(
                *(LiteralRule("\\u"), match_any_of("dD"), match_any_of("89abAB"), _HEX, _HEX),
                *(LiteralRule("\\u"), match_any_of("dD"), match_any_of("cdefCDEF"), _HEX, _HEX),
            ),
        )
    return make_choice(options) if options else LiteralRule(f"\\u{allowed.ranges[0][0]:04x}")


def _escape_string_rule(rule: Rule, quote_style: QuoteStyle) -> Rule:
    r"""Convert `rule` from unescaped characters to escaped text. A line feed becomes `\n`."""
    match rule:
        case CharacterClass():
            return _build_escaped_character(rule, quote_style)
        case RepeatRule(inner, min_count, max_count, in_string):
            return RepeatRule(_escape_string_rule(inner, quote_style), min_count, max_count, in_string)
        case SequenceRule(rules):
            return make_sequence(*(_escape_string_rule(part, quote_style) for part in rules))
        case AlternationRule(rules):
            return make_choice(_escape_string_rule(option, quote_style) for option in rules)
        case _:
            raise TypeError(f"Expected a string rule with only character classes, got {rule!r}.")


def dump_json(value: object, separators: tuple[str, str] = (",", ":")) -> str:
    return json.dumps(value, ensure_ascii=False, separators=separators)


class JsonRuleBuilder:
    """Builds rules for JSON values. Subclasses in `literals` override strings, keys and constants."""

    _quote_styles: tuple[QuoteStyle, ...] = (_JSON,)

    def __init__(self, definitions: RuleDefinitions, budget: GrammarBudget, *, compact: bool) -> None:
        self._definitions = definitions
        self._budget = budget
        self._compact = compact
        self._whitespace = EMPTY if compact else definitions.intern_rule(make_optional(_WHITESPACE))
        self._comma = make_sequence(LiteralRule(","), self._whitespace)

    def build_arguments(self, simplified: SimplifiedSchema) -> Rule:
        return self.build_value(simplified)

    def build_value(self, simplified: SimplifiedSchema, index: int = 0) -> Rule:
        return self._definitions.define_rule(
            (self, simplified, index), lambda: self.build_union(simplified, simplified.values[index])
        )

    def build_union(self, simplified: SimplifiedSchema, value_types: Sequence[ValueType]) -> Rule:
        options = [
            self._build_value_type(simplified, value_type)
            for value_type in value_types
            if not isinstance(value_type, ConstantType)
        ]
        if constants := [
            value_type.value for value_type in value_types if isinstance(value_type, ConstantType)
        ]:
            options.append(self._definitions.intern_rule(self._build_constants(constants)))
        return make_choice(options)

    def build_continuation(self, partial_state: PartialJsonState, only_required: bool) -> Rule:
        """Return the rule from `partial_state`, the state at the resume offset, through the closing bracket
        of the outermost container.
        """
        parts: list[Rule] = (
            [self._build_string_suffix(partial_state.quote)] if partial_state.in_string else []
        )
        for container in reversed(partial_state.containers):
            if isinstance(container, OpenObject):
                simplified, objects = simplify_open_object(
                    container, self._budget, only_required and container is partial_state.containers[-1]
                )
                parts.append(
                    make_choice(
                        self._build_members(simplified, value_type, container.keys) for value_type in objects
                    )
                )
            else:
                simplified, arrays = simplify_open_array(container, self._budget)
                parts.append(
                    make_choice(
                        self._build_items(simplified, value_type, container.length) for value_type in arrays
                    )
                )
        return make_sequence(*parts)

    def _build_value_type(
        self, simplified: SimplifiedSchema, value_type: StringType | NumberType | ArrayType | ObjectType
    ) -> Rule:
        match value_type:
            case StringType():
                return self._build_string(value_type)
            case NumberType():
                return build_number_rule(value_type, self._definitions)
            case ArrayType():
                return make_sequence(LiteralRule("["), self._build_items(simplified, value_type, 0))
            case ObjectType():
                return make_sequence(LiteralRule("{"), self._build_members(simplified, value_type, ()))

    def _build_string(self, value_type: StringType) -> Rule:
        def build_rule() -> Rule:
            return make_choice(
                TerminalRule(
                    make_sequence(LiteralRule(q.quote), q.build_string_suffix(value_type.characters))
                )
                for q in self._quote_styles
            )

        return self._definitions.define_rule((value_type, self._quote_styles), build_rule)

    def _build_string_suffix(self, quote: str) -> Rule:
        return TerminalRule(_JSON.build_string_suffix())

    def _build_constants(self, values: Sequence[object]) -> Rule:
        serializations = (
            serialization for value in values for serialization in self._list_serializations(value)
        )
        return TerminalRule(make_choice(map(LiteralRule, dict.fromkeys(serializations))))

    def _list_serializations(self, value: object) -> list[str]:
        return [dump_json(value)] if self._compact else [dump_json(value), dump_json(value, (", ", ": "))]

    def _build_key(self, key: str) -> Rule:
        return self._build_constants([key])

    def _add_closing_bracket(self, inside: Rule, bracket: str, existing_keys: int) -> Rule:
        """Return `inside` followed by `bracket`, with optional whitespace that occurs once if it is empty."""
        if inside == EMPTY or self._compact or existing_keys:
            return make_sequence(inside, self._whitespace, LiteralRule(bracket))
        options = inside.rules if isinstance(inside, AlternationRule) else (inside,)
        non_empty = make_sequence(
            make_choice(option for option in options if option != EMPTY), self._whitespace
        )
        return make_sequence(
            self._whitespace,
            make_optional(non_empty) if EMPTY in options else non_empty,
            LiteralRule(bracket),
        )

    def _build_items(self, simplified: SimplifiedSchema, value_type: ArrayType, existing_keys: int) -> Rule:
        return self._add_closing_bracket(
            build_items_rule(
                value_type, lambda value: self.build_value(simplified, value), self._comma, existing_keys
            ),
            "]",
            existing_keys,
        )

    def _build_members(
        self, simplified: SimplifiedSchema, value_type: ObjectType, existing_keys: Sequence[str]
    ) -> Rule:
        def build_member(key: Rule, value: int) -> MemberRule:
            return MemberRule(
                self._definitions.intern_rule(
                    make_sequence(
                        key, LiteralRule(":"), self._whitespace, self.build_value(simplified, value)
                    )
                )
            )

        def build_declared_member(key: str, value: int) -> MemberRule:
            return build_member(self._build_key(key), value)

        excluded_keys = (*value_type.properties, *existing_keys)
        additional_members = [
            build_member(self._build_undeclared_key(key, excluded_keys), value)
            for key, value in value_type.additional_members
        ]
        inside = MemberRuleBuilder(
            value_type,
            build_declared_member,
            additional_members,
            self._comma,
            self._definitions,
            existing_keys,
        ).build_rule()
        return self._add_closing_bracket(inside, "}", len(existing_keys))

    def _build_undeclared_key(self, key: StringType, excluded_keys: Sequence[str]) -> Rule:
        # A key must diverge from declared keys at an unescaped character, never inside an escape.
        options = []
        for quote_style in () if key.characters else self._quote_styles:
            quote, letters = LiteralRule(quote_style.quote), match_none_of(quote_style.must_escape)
            plain = [
                dump_json(name)[1:-1].partition("\\")[0].partition(quote_style.quote)[0]
                for name in excluded_keys
            ]
            if other := build_undeclared_key_rule(
                plain, letters, quote_style.build_string_suffix(), quote, self._budget
            ):
                options.append(TerminalRule(make_sequence(quote, other)))
        return self._definitions.intern_rule(make_choice(options)) if options else self._build_string(key)

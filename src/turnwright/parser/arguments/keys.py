"""Checks argument keys that the tool does not declare, all of which an open schema would accept."""

import json
import re
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from turnwright.parser.arguments.json.validation import validate_or_repair
from turnwright.parser.arguments.results import FaultRecord, InvalidArguments, ValidArguments
from turnwright.schema.checking import CheckedSchema
from turnwright.schema.nodes import UNCONSTRAINED
from turnwright.schema.strict_json import InvalidJsonError, decode_json, decode_well_formed_json

_WRAPPERS = ("arguments", "input")
_KEY_PADDING = " \t\"'"
_PLAUSIBLE_KEY = re.compile(r"[\w$@#][\w$@#.:/ \[\]-]*")
_MARKUP = re.compile(r"[<>=\"]|\A(?:[,}\n]|\Z)")
_FIRST_KEY = re.compile(r'\s*\{\s*"(\w+)"')
_UNWRAPPED: FaultRecord = ("bad-arguments", "repaired", "the arguments stood in a wrapper")
_UNQUOTED: FaultRecord = ("brittle-parse", "repaired", "a key stood in quotes or spaces")


class KeyChecker:
    """Repairs or reports one call's undeclared keys. `seen` lists ambiguities that were already retried."""

    def __init__(self, schema: CheckedSchema | None, seen: Collection[str]) -> None:
        self._schema_node = schema.root_node if schema else UNCONSTRAINED
        self._declared = self._schema_node.properties
        self._seen = seen

    def unquote_key(self, key: str) -> str:
        """Return the declared key that equals `key` without surrounding quotes or spaces, or else `key`."""
        unquoted = key.strip(_KEY_PADDING)
        return unquoted if unquoted in self._declared and key not in self._declared else key

    def may_be_wrapped(self, start: list[str]) -> bool:
        """Return whether the chunks in `start` begin a wrapper object, which prevents streaming."""
        first = _FIRST_KEY.match("".join(start[:16])[:64])
        return first is not None and self._is_wrapper(first[1])

    def find_ambiguities(self, keys: Collection[str], earlier: Collection[str] = ()) -> tuple[str, ...]:
        """Return an ambiguity label for each of `keys` that may be a corrupted declared key.

        For a tool with `dry_run`, these include `dry`, `dry_runtrue` and `cmd=cmd`, but not `colour`. A key
        that contains markup stays ambiguous after any number of retries.
        """
        present_keys = {*keys, *earlier}
        resolved_keys = [self._schema_node.resolve_key(self.unquote_key(key), present_keys) for key in keys]
        undeclared, present = self._list_undeclared_keys(resolved_keys), set(resolved_keys)
        absent = (
            [key for key in self._declared if key not in present and key not in earlier] if undeclared else []
        )

        def is_ambiguous(key: str) -> bool:
            if _MARKUP.search(key):
                return True
            resembles = any(
                other.startswith(key) or (min(len(key), len(other)) > 2 and (key in other or other in key))
                for other in absent
            )
            is_implausible = bool(self._declared) and not _PLAUSIBLE_KEY.fullmatch(key)
            return (resembles or is_implausible) and f"key {key}" not in self._seen

        return tuple(f"key {key}" for key in undeclared if is_ambiguous(key))

    def check_keys(self, result: ValidArguments | InvalidArguments) -> ValidArguments | InvalidArguments:
        """Return `result` with unambiguous key errors repaired, and other undeclared keys reported."""
        if result.text is None or not self._declared:
            return result
        arguments = decode_well_formed_json(result.text)
        if not self._list_undeclared_keys(arguments):
            return result
        if isinstance(repaired := self._repair_keys(arguments), ValidArguments):
            earlier_repairs = result.repairs if isinstance(result, ValidArguments) else ()
            result = replace(repaired, repairs=earlier_repairs + repaired.repairs)
            arguments = decode_well_formed_json(result.text)
        if isinstance(result, InvalidArguments):
            # Arguments with markup in a key are not well formed, and so are never forwarded.
            has_markup = any(map(_MARKUP.search, self._list_undeclared_keys(arguments)))
            return replace(result, text=None) if has_markup else result
        if ambiguities := self.find_ambiguities(arguments):
            return InvalidArguments("bad-arguments", "a key may be a damaged one", ambiguities=ambiguities)
        names = ", ".join(json.dumps(key[:64]) for key in self._list_undeclared_keys(arguments))
        faults: tuple[FaultRecord, ...] = (
            (("unknown-key", "forwarded", f"it does not declare {names}"),) if names else ()
        )
        return replace(result, faults=result.faults + faults)

    def _repair_keys(self, arguments: dict[str, object]) -> ValidArguments | None:
        """Return `arguments` with keys unquoted, or unwrapped from `{"arguments": {...}}`, if that is
        valid.
        """
        repaired: object = {self.unquote_key(key): value for key, value in arguments.items()}
        fault = _UNQUOTED
        if len(arguments) == 1 and self._is_wrapper(next(iter(arguments))):
            [repaired], fault = arguments.values(), _UNWRAPPED
            try:
                repaired = decode_json(repaired) if isinstance(repaired, str) else repaired
            except InvalidJsonError:
                return None
        has_key_collision = (
            isinstance(repaired, dict) and fault is _UNQUOTED and len(repaired) < len(arguments)
        )
        if not isinstance(repaired, dict) or has_key_collision or repaired == arguments:
            return None
        result = validate_or_repair(json.dumps(repaired, ensure_ascii=False), self._schema_node, repair=True)
        return replace(result, faults=(fault,)) if isinstance(result, ValidArguments) else None

    def _is_wrapper(self, key: str) -> bool:
        return key in _WRAPPERS and bool(self._declared) and key not in self._declared

    def _list_undeclared_keys(self, keys: Iterable[str]) -> list[str]:
        return list(filter(self._schema_node.is_undeclared, keys))

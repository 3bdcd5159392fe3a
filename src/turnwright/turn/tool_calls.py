"""A turn's partial and complete tool calls, and the detection of tool-call loops."""

import hashlib
import json
from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from turnwright.parser.arguments.elements import ElementsReader
from turnwright.parser.arguments.json.nulls import remove_invalid_optional_nulls
from turnwright.parser.arguments.json.reader import JsonReader
from turnwright.parser.arguments.keys import KeyChecker
from turnwright.parser.arguments.results import InvalidArguments, ValidArguments
from turnwright.parser.arguments.tagged.reader import CdataDecoder, TaggedReader
from turnwright.parser.listener import SourceMap, ToolCallOffset, ValueOffset
from turnwright.schema.checking import CheckedSchema
from turnwright.schema.strict_json import decode_well_formed_json
from turnwright.turn.event_buffer import MIN_STREAMING_CHARS
from turnwright.types.events import FaultAction
from turnwright.types.syntax import BodyForm, Elements


class PartialToolCall:
    """A tool call that is being generated. `earlier_arguments` are those of this turn's calls to the same
    tool.
    """

    def __init__(
        self,
        name: str,
        position: ToolCallOffset,
        arguments_start: int,
        schema: CheckedSchema | None,
        repair: bool,
        earlier_arguments: Iterable[str],
        ambiguities: Collection[str],
    ) -> None:
        self.name, self.position, self.arguments_start = name, position, arguments_start
        self.body_form: BodyForm | None = None
        self.source_map: SourceMap | None = None
        self.text_start = ValueOffset(arguments_start)  # of the body, or of the last value
        self.text_length = 0
        self.value_starts: list[ValueOffset] = []
        self.value_ends: list[int] = []
        self.keys: dict[str, None] = {}  # of the tagged arguments
        # These are reported only if the call is delivered.
        self.faults: list[tuple[str, FaultAction, str]] = []
        self.is_long = False  # long enough to stream, and not a repeat of an earlier call so far
        self.is_streaming = False
        self._schema, self._repair, self._ambiguities = schema, repair, ambiguities
        self._keys = KeyChecker(schema, ambiguities)
        self._tagged = TaggedReader(schema, repair)
        self._reader: JsonReader | ElementsReader | TaggedReader = self._tagged
        self._cdata: CdataDecoder | None = None
        self._size = len(name)
        self._text_parts: list[str] = []
        self._final: list[str] = []  # unsent JSON that no repair or resume can change
        self._final_length = 0
        self._possible_repeats = list(earlier_arguments)

    @property
    def header_is_last(self) -> bool:
        """Whether the name follows the arguments, so that a resume cannot keep the header."""
        return self.arguments_start == self.position.start

    @property
    def in_long_string(self) -> bool:
        return isinstance(self._reader, JsonReader) and self._reader.in_long_string

    @property
    def body_text(self) -> str:
        """The body received so far, with literals translated to JSON. It is empty for tagged arguments."""
        return "".join(self._text_parts) if self.body_form else ""

    @property
    def declared_keys(self) -> Collection[str]:
        return self._schema.root_node.properties if self._schema else ()

    def has_malformed_value(self, arguments: str, missing_keys: Iterable[str]) -> bool:
        """Return whether a tagged value in `arguments` is malformed JSON, or has a tag of a missing key."""
        if not (self.keys and self._schema):
            return False
        tag_ends = [f"{key}{end}" for key in missing_keys for end in (">", '">')]
        return any(
            any(tag_end in value for tag_end in tag_ends)
            or (value.startswith(("[", "{")) and not self._schema.root_node.get_member(key).is_valid(value))
            for key, value in decode_well_formed_json(arguments).items()
            if isinstance(value, str)
        )

    def truncate(self, text: str) -> None:
        """Replace `body_text` by its prefix `text`, so that `finish` validates only that."""
        assert self.body_form
        self.open_body(self.body_form, self.text_start, self.source_map)
        self._reader.feed(text)

    def add_fault(self, kind: str, action: FaultAction, detail: str) -> None:
        self.faults.append((kind, action, detail))

    def open_body(self, form: BodyForm, start: ValueOffset, source_map: SourceMap | None) -> None:
        self.body_form, self.text_start, self.source_map = form, start, source_map
        if isinstance(form, Elements):
            self._reader = ElementsReader(self._schema, self._repair, form, self._ambiguities)
        else:
            self._reader = JsonReader(self._schema, self._repair)

    def open_argument(
        self, key: str, json_type: str | None, start: ValueOffset, cdata: bool
    ) -> InvalidArguments | None:
        """Start the tagged argument `key`. Return the error if the key is ambiguous, and otherwise None."""
        if ambiguities := self._keys.find_ambiguities([key], self.keys):
            return self.abandon(ambiguities)
        if (declared := self._keys.unquote_key(key)) != key:
            self.add_fault("brittle-parse", "repaired", f"{self.name}: a key stood in quotes or spaces")
        if declared in self.keys:
            self.add_fault("brittle-parse", "repaired", f"{self.name}: an argument was duplicated")
        self.text_start, self.text_length = start, 0
        self.value_starts.append(start)
        self.keys[declared] = None
        self._cdata = CdataDecoder() if cdata else None
        self._size += len(key)
        self._buffer_final(self._tagged.open_argument(declared, json_type))
        return None

    def feed(self, text: str) -> str:
        """Append `text` to the body or value. If the call is streaming, return the JSON that became final."""
        self.text_length += len(text)
        self._text_parts.append(text)
        final = self._reader.feed(self._cdata.feed(text) if self._cdata else text)
        if self.is_streaming:
            return self._take_final() + final if self._final else final
        self._buffer_final(final)
        self._size += len(text)
        if self._size >= MIN_STREAMING_CHARS and not (
            self.is_long or self._possible_repeats or self.header_is_last
        ):
            self.is_long = bool(self._final or self._schema) and not self._keys.may_be_wrapped(self._final)
        return ""

    def close_argument(self, end: int) -> InvalidArguments | None:
        """End the tagged argument at the offset `end`. Return the error if its CDATA section is malformed."""
        if self._cdata:
            if (rest := self._cdata.close()) is None:
                return self.abandon(())
            self._buffer_final(self._tagged.feed(rest))
        self.value_ends.append(end)
        self._buffer_final(self._tagged.close_argument())
        return None

    def flush_reader(self) -> None:
        """Make the text that the reader has buffered final, so that no later repair changes it."""
        self._buffer_final(self._reader.flush())

    def start_streaming(self) -> str:
        """Mark the call as streaming, and return the JSON that is already final."""
        self.is_streaming = True
        return self._take_final()

    def _take_final(self) -> str:
        text = "".join(self._final)
        self._final.clear()
        return text

    def finish(self, by_marker: bool) -> ValidArguments | InvalidArguments:
        """Repair and validate the arguments. `by_marker` means that the model generated the end marker."""
        result = self._reader.finish(by_marker)
        if self._schema and self._repair:
            result = remove_invalid_optional_nulls(result, self._schema.root_node)
        result = self._keys.check_keys(result)
        if isinstance(result, InvalidArguments):
            has_no_resume_offset = result.ambiguities and self.is_long and not result.keep_length
            return self.abandon(result.ambiguities) if has_no_resume_offset else result
        if self.source_map:
            result = replace(result, repairs=(*result.repairs, *self.source_map.repairs))
        self.faults += [("bad-json", "repaired", f"{self.name}: {repair}") for repair in result.repairs]
        self.faults += [(kind, action, f"{self.name}: {detail}") for kind, action, detail in result.faults]
        return result

    def abandon(self, ambiguities: tuple[str, ...]) -> InvalidArguments:
        """End a call whose markup is malformed or has `ambiguities`, and return how much can be kept."""
        invalid = self._reader.finish_as_invalid()
        if ambiguities:
            return replace(
                invalid, kind="marker-in-value", detail="its markup has two readings", ambiguities=ambiguities
            )
        return invalid

    def _buffer_final(self, final: str) -> None:
        if final:
            if self._possible_repeats:
                self._possible_repeats = [
                    earlier_arguments
                    for earlier_arguments in self._possible_repeats
                    if earlier_arguments.startswith(final, self._final_length)
                ]
            self._final_length += len(final)
            self._final.append(final)


class ParsedToolCall(Struct, frozen=True):
    """A complete tool call that passed validation."""

    name: str
    arguments: str
    position: ToolCallOffset
    digest: bytes  # equal for calls that differ only in spacing or key order

    @classmethod
    def from_arguments(cls, name: str, arguments: str, position: ToolCallOffset) -> ParsedToolCall:
        return cls(name, arguments, position, compute_call_digest(name, arguments))


def compute_call_digest(name: str, arguments: str) -> bytes:
    """Return a hash that is equal for tool calls that differ only in spacing or key order."""
    try:
        canonical = json.dumps(json.loads(arguments), sort_keys=True)
    except ValueError, RecursionError:
        canonical = ascii(arguments)
    return hashlib.sha256(f"{name!a}{canonical}".encode()).digest()


def find_repeated_run(calls: Sequence[ParsedToolCall], min_repeats: int) -> int | None:
    """Return the number of `calls` up to the end of the first copy of a run that repeats to their end.

    Return None unless a run occurs `min_repeats` times in a row. For X A B A B A B and 3, return 3.
    """
    digests = [call.digest for call in calls]
    for length in range(1, len(digests) // min_repeats + 1 if min_repeats > 1 else 0):
        if (
            digests[-1] == digests[-1 - length]
            and digests[-length * min_repeats :] == digests[-length:] * min_repeats
        ):
            count = len(digests) - length * (min_repeats - 1)
            while count > length and digests[count - 1] == digests[count - 1 - length]:
                count -= 1
            return count
    return None

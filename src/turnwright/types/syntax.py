"""The declarative output syntax of a family, from which both the parser and the grammar are built.

A marker is the exact text that the model generates. Any part of it that is a special token matches by id
only, and the rest matches as text. Slots are `{name}`, `{index}`, `{id}`, `{key}` and `{type}`. A model may
generate any `{index}` or `{id}`, and both are discarded. Two `{name}` slots in one marker must be equal.

The grammar generates markers exactly. The parser is lenient: whitespace at either end of a marker is optional
padding that it strips, and it accepts any whitespace between a tool call's tags.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar

SLOT = re.compile(r"\{(name|index|id|key|type)\}")
# A key that a notation can write without quotes.
UNQUOTED_KEY = re.compile(r"""(?!\s)[^\x00-\x1f,:=(){}\[\]<>"']+(?<!\s)""")


@dataclass(frozen=True, slots=True)
class Block:
    """A span of output between the markers `open` and `close`. Tolerated variants are parsed, but never
    generated.
    """

    open: str
    close: str
    tolerated_opens: tuple[str, ...] = ()
    tolerated_closes: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Json:
    """Arguments as one JSON object, between optional markers."""

    open: str = ""
    close: str = ""


@dataclass(frozen=True, slots=True)
class Tagged:
    """Arguments with one tag each: `open`, the value, `close`. A string is raw and any other value is JSON.

    Trailing whitespace of `open` and leading whitespace of `close` pad the value. Only that much is stripped.
    """

    open: str
    close: str
    # What fills `{type}` for each JSON type: string, number, boolean, null, object and array.
    # Empty where the format carries no type, so that the tool's schema decides.
    type_words: dict[str, str] = field(default_factory=dict, hash=False)
    cdata: bool = False  # a string may be wrapped in an XML CDATA section, which is stripped


@dataclass(frozen=True, slots=True)
class Elements:
    """Arguments as nested elements named after their keys, with `item` for an array's entries."""

    tag_prefix: str  # precedes every `<key>` and `</key>`
    item: str = "item"


@dataclass(frozen=True, slots=True)
class Keywords:
    """Arguments in Python's keyword syntax: `path='a.py', limit=3`."""

    separator: str = ", "  # a comma, with the whitespace that the model writes after it
    open: ClassVar[str] = ""
    close: ClassVar[str] = ""


@dataclass(frozen=True, slots=True)
class Braced:
    """Arguments as one object with unquoted keys, and raw strings delimited by `quote`:
    `{path:«a.py«,n:3}`.
    """

    quote: str
    open: ClassVar[str] = ""
    close: ClassVar[str] = ""


Notation = Keywords | Braced  # JSON values in another syntax
BodyForm = Json | Elements | Notation  # all arguments in one body
ArgumentForm = BodyForm | Tagged


@dataclass(frozen=True, slots=True, kw_only=True)
class Call:
    """The syntax of one tool call: `open`, which contains `{name}`, the arguments, and `close`.

    Either marker may contain `{id}`.
    """

    open: str
    arguments: tuple[ArgumentForm, ...]  # the first is the one that the model usually writes
    close: str  # may be a stop token, which then ends the turn as well
    separator: str = ""
    tolerated_opens: tuple[str, ...] = ()
    tolerated_closes: tuple[str, ...] = ()
    escapes: tuple[tuple[str, str], ...] = ()  # in names and keys: (character, escape), applied in order
    first_index: int = 0
    index_counts_history: bool = False  # `{index}` numbers the calls of the whole conversation
    envelope: Block | None = None  # the markers around a tool call that is a single JSON object

    @property
    def argument_markers(self) -> Iterator[str]:
        for form in self.arguments:
            match form:
                case Elements(marker) | Braced(marker):
                    yield marker
                case _:
                    yield from (form.open, form.close)


@dataclass(frozen=True, slots=True, kw_only=True)
class MessageHeader:
    """The syntax of a Harmony message header. Its fields come in any order, and determine the message type.

    A message with a recipient is a tool call. Any other is reasoning or content, depending on its channel.
    """

    start: str  # the longest text that may precede the fields
    channel: str  # these three each begin a field
    recipient: str
    content_type: str
    end: str
    role: str  # a message to the model itself has no recipient
    namespace: str  # before a tool's name
    reasoning_channel: str
    call_channel: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Syntax:
    """The output syntax of a turn: optional reasoning, content, optional tool calls, `end`,
    and a stop token.
    """

    call: Call
    stops: tuple[str, ...]  # the stop tokens' texts; any missing from the vocabulary is ignored
    reasoning: Block | None = None
    content: Block | None = None  # the content's markers; with no `close`, tool calls replace the content
    writes_empty_content: bool = True  # False if the content block is omitted when empty
    section: Block | None = None  # around all the calls
    content_separator: str = ""  # padding between non-empty content and the tool calls
    end: str = ""
    # parsed instead of the start markers above, which are then only generated
    header: MessageHeader | None = None

    @property
    def content_precedes_calls(self) -> bool:
        """Whether the content block is generated before any tool call, even if it is empty."""
        return self.content is not None and bool(self.content.close) and self.writes_empty_content

    def build_reasoning_end(self) -> str:
        """Return the markers that end the reasoning and start the content."""
        return (self.reasoning.close if self.reasoning else "") + (self.content.open if self.content else "")


def build_call_slots(index: int) -> dict[str, str]:
    """Return the `index` and `id` slot values for the tool call at `index`.

    The id has nine alphanumeric characters, as Mistral's templates require.
    """
    return {"index": str(index), "id": f"call{index:05}"}


def fill_marker_slots(
    marker: str, escapes: tuple[tuple[str, str], ...] = (), /, **slots: str
) -> list[tuple[str, bool]]:
    """Substitute `slots` into `marker`, and return `(text, is_slot_value)` runs up to the first missing slot.

    `<f={name}>` with the name `run` returns `("<f=", False), ("run", True), (">", False)`. `escapes` are
    applied to each value. Values are separate runs because they are client text, which must never be
    tokenized as a special token.
    """
    runs: list[tuple[str, bool]] = []
    for position, run in enumerate(SLOT.split(marker)):
        if position % 2 == 0:
            runs.append((run, False))
        elif run not in slots:
            break
        else:
            value = slots[run]
            for character, escape in escapes:
                value = value.replace(character, escape)
            runs.append((value, True))
    return [run for run in runs if run[0]]

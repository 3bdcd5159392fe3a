"""The API-independent request types. `None` means that the client did not set the field.

No text in a request contains a lone surrogate: readers replace them with U+FFFD, so surrogates can be used as
placeholders for special tokens.
"""

from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from turnwright.types.events import Fault

JsonObject = dict[str, Any]
Role = Literal["system", "user", "assistant", "tool"]


class Image(Struct, frozen=True):
    """An input image. Readers set only `url`. Loading converts it to a `data:` URL and sets the size in
    pixels.
    """

    url: str
    width: int = 0
    height: int = 0


class Attachment(Struct, frozen=True):
    """A content part that is neither text nor an image, such as a PDF or audio. No renderer receives one."""

    kind: str  # the part's `type` in the client's API
    path: str  # the location of that field in the request body
    chat_part: JsonObject | None = None  # its Chat Completions form, if an endpoint may be sent it


ContentPart = str | Image | Attachment


class Tool(Struct, frozen=True):
    name: str
    parameters: JsonObject | None
    # The entry as templates print it, {"type": "function", "function": {...}}, keys in the order sent.
    declaration: JsonObject
    strict: bool = False


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str  # as sent, valid or not; an object is serialized as JSON with spaces


class Message(Struct, frozen=True):
    role: Role
    parts: tuple[ContentPart, ...] = ()
    name: str | None = None
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None  # the call that a tool message answers
    tools: tuple[Tool, ...] = ()  # declared by a system message
    partial: bool = False  # the last message only: the output continues it

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))


class ToolChoice(Struct, frozen=True):
    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None  # a named choice has mode "required"
    disallowed_tools: frozenset[str] = frozenset()  # tools that were declared, but may not be called now


class ResponseFormat(Struct, frozen=True):
    kind: Literal["json_object", "json_schema", "text"]  # "text" is an unquoted string that matches `schema`
    schema: JsonObject | None = None
    name: str | None = None
    described: bool = False  # add a schema instruction to the prompt, if the template cannot render it


class ThinkingConfig(Struct, frozen=True):
    enabled: bool | None = None
    effort: str | None = None  # any word; a family maps it to the nearest level that it has
    keep: bool | None = None  # keep the reasoning of earlier turns
    budget: int | None = None  # in tokens
    hidden: bool = False  # the client disabled thinking, but the model cannot
    left_to_model: bool = False  # unset in the request, so the template lets the model choose


class Sampling(Struct, frozen=True, kw_only=True):
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None  # 0 turns it off
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    logit_bias: dict[int, float] | None = None


class Request(Struct, frozen=True):
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = ToolChoice()
    parallel_calls: bool = True
    response_format: ResponseFormat | None = None
    thinking: ThinkingConfig = ThinkingConfig()
    sampling: Sampling = Sampling()
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    choices: int = 1
    top_logprobs: int | None = None  # 0 requests only the sampled token's logprob
    # `chat_template_kwargs`, without the aliases of the thinking settings.
    template_arguments: JsonObject = field(default_factory=dict)
    cache_salt: str = ""  # isolates the cache entries of different tenants
    cache_key: str | None = None  # the client's identifier for this conversation
    ignore_eos: bool = False
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    priority: int = 0  # lower values are scheduled first
    return_token_ids: bool = False
    add_generation_prompt: bool = True  # False only for token counting, where no output follows
    omitted_calls: int = 0  # if `messages` is an excerpt: the number of tool calls that it omits
    has_restored_reasoning: bool = False  # the store had the last tool calls' reasoning, which may be empty
    omissions: tuple[Fault, ...] = ()  # ignored inputs, which the response reports

    @property
    def all_tools(self) -> tuple[Tool, ...]:
        """The request's tools, then those that its messages declare, excluding disallowed ones."""
        later = [tool for message in self.messages if message.tools for tool in message.tools]
        return tuple(
            [tool for tool in (*self.tools, *later) if tool.name not in self.tool_choice.disallowed_tools]
        )

    @property
    def images(self) -> tuple[Image, ...]:
        return tuple([part for message in self.messages for part in message.parts if type(part) is Image])


class RequestDefaults(Struct, frozen=True):
    """Values for the fields that a request leaves unset. The server's defaults override the family's."""

    sampling: Sampling = Sampling()
    thinking: ThinkingConfig = ThinkingConfig()
    max_tokens: int | None = None
    template_arguments: JsonObject = field(default_factory=dict)


def _merge_structs[Record: Struct](upper: Record, lower: Record) -> Record:
    """Return `lower` with each field that is not None in `upper` replaced by that value."""
    return replace(lower, **{name: value for name, value in asdict(upper).items() if value is not None})


def merge_defaults(upper: RequestDefaults, lower: RequestDefaults) -> RequestDefaults:
    """Merge two sets of defaults. Values set in `upper` override those in `lower`."""
    return RequestDefaults(
        sampling=_merge_structs(upper.sampling, lower.sampling),
        thinking=_merge_structs(upper.thinking, lower.thinking),
        max_tokens=upper.max_tokens or lower.max_tokens,
        template_arguments=lower.template_arguments | upper.template_arguments,
    )


def get_options(request: Request) -> RequestDefaults:
    """Return the values of `request` for the fields that can have defaults."""
    return RequestDefaults(request.sampling, request.thinking, request.max_tokens, request.template_arguments)


def apply_defaults(request: Request, defaults: RequestDefaults) -> Request:
    """Return `request` with its unset fields taken from `defaults`."""
    if request.thinking.effort is not None:
        # An explicit effort enables thinking, even if `defaults` disables it.
        defaults = replace(defaults, thinking=replace(defaults.thinking, enabled=None))
    return replace(request, **asdict(merge_defaults(get_options(request), defaults)))

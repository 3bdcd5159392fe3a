"""State shared by the checks of one endpoint: detected capabilities and all received responses."""

import json
from dataclasses import dataclass
from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING, Any

from turnwright.doctor.chat_response import ReceivedResponse, parse_chat_response
from turnwright.doctor.check import CheckInconclusiveError
from turnwright.doctor.client import HttpRecord, ProbeClient
from turnwright.doctor.conversations import QUESTION, WEATHER_REQUEST, build_chat_request
from turnwright.doctor.json_access import get_int, get_list, get_path, get_string
from turnwright.types.errors import SetupError
from turnwright.types.request import JsonObject

if TYPE_CHECKING:
    from turnwright.models.loaded_model import LoadedModel

_THINKING_ON = {"chat_template_kwargs": {"enable_thinking": True, "thinking": True}}

QUICK_TOKEN_BUDGET = 2000  # a quick run generates fewer tokens than this

_MAX_LOST_REQUESTS = 3
_QUESTION_TOKENS = 400  # also the maximum output limit in a quick run
_THINKING_TOKENS = 1500
_INPUT_FIELDS = ("prompt_tokens", "input_tokens", "cache_read_input_tokens")
_OUTPUT_FIELDS = ("completion_tokens", "output_tokens")
_CONTEXT_FIELDS = (("max_model_len",), ("context_length",), ("context_window",), ("meta", "n_ctx"))


@dataclass(frozen=True, slots=True)
class ObservedPrompt:
    """The token count and, if the endpoint exposes them, the token ids of a prompt."""

    record: HttpRecord
    count: int
    ids: list[Any] | None = None


def _sum_usage(record: HttpRecord, fields: tuple[str, ...]) -> int:
    """Return the sum of `fields` in the usage of `record`, in any of the three APIs."""
    frames = [event.data for event in record.events] or [record.json]
    containers = [
        container
        for frame in frames
        for container in (frame, get_path(frame, "message"), get_path(frame, "response"))
    ]
    return sum(max(get_int(container, "usage", field) or 0 for container in containers) for field in fields)


class ProbeRun:
    def __init__(
        self, client: ProbeClient, model: str | None, vendor: LoadedModel | None, *, full: bool, quick: bool
    ) -> None:
        """List the models through `client` and send a first chat request. Raise `SetupError` if that request
        fails.
        """
        self.client = client
        self.vendor = vendor
        self.full = full
        self._quick = quick
        self._generated_tokens = 0
        self.responses: list[ReceivedResponse] = []
        self.tokens = 0
        self._deadline = monotonic() + client.timeout * (400 if full else 40)
        self._lost_requests = 0
        self._seconds_per_token = 0.005  # slowest observed rate; determines the request timeout
        self._records: dict[str, HttpRecord] = {}
        self._responses_by_record: dict[int, ReceivedResponse] = {}

        card = self._fetch_model_card(model)
        self.model = model or get_string(card, "id")
        self.engine = get_string(card, "owned_by")
        self.model_source = self._fetch_model_path() or get_string(card, "root") or self.model
        self.context = next(filter(None, (get_int(card, *path) for path in _CONTEXT_FIELDS)), None)
        self.sampling: JsonObject = {"temperature": 0, "seed": 7}
        self.greeting = self._check_chat_route()

    def _fetch_model_card(self, model: str | None) -> Any:
        client = self.client
        listing = client.send(f"{client.api}/models", None, client.timeout / 4)
        if listing.is_route_missing:
            root_listing = client.send(f"{client.root}/models", None, client.timeout / 4)
            if get_list(root_listing.json, "data"):
                client.api, listing = client.root, root_listing
        cards = {name: card for card in get_list(listing.json, "data") if (name := get_string(card, "id"))}
        if model is None and len(cards) > 1:
            raise SetupError(
                f"The endpoint serves several models. Select one with --model: {', '.join(cards)}"
            )
        return cards.get(model or next(iter(cards), ""))

    def _fetch_model_path(self) -> str:
        """Return the model's path from the engines whose model card has only its alias, or ""."""
        route = {"llamacpp": "props", "sglang": "model_info"}.get(self.engine)
        if route is None:
            return ""
        record = self.client.send(f"{self.client.root}/{route}", None, self.client.timeout / 4)
        # A llama-server router has no model of its own.
        return "" if get_string(record.json, "role") == "router" else get_string(record.json, "model_path")

    def _check_chat_route(self) -> ReceivedResponse:
        greeting = build_chat_request("Say hello.", max_tokens=16)
        response = self.send_chat(greeting)
        if response.record.is_rejected:
            self.sampling = {}  # some vendors reject custom sampling parameters
            response = self.send_chat(greeting)
        if response.ok:
            return response
        advice = "Check the URL." if self.model else "Check the URL, and name the model with --model."
        if response.record.status in (401, 403):
            advice = "Pass the API key with --api-key."
        elif 300 <= response.record.status < 400:
            advice = "Redirects are not followed: pass the final URL."
        elif response.record.status >= 500:
            advice = "Check that the engine is running."
        raise SetupError(
            f"Chat request to {response.record.url} failed. {advice} Result: {response.display_text}"
        )

    @property
    def abort_reason(self) -> str:
        """The reason the run was aborted, or "" while requests are still sent."""
        if self._lost_requests >= _MAX_LOST_REQUESTS:
            return f"Aborted after {_MAX_LOST_REQUESTS} requests were dropped, timed out or never ended."
        return (
            "Aborted because the run exceeded its deadline (see --timeout)."
            if monotonic() > self._deadline
            else ""
        )

    def post_request(
        self, url: str, body: JsonObject, *, again: bool = False, sample: int | None = None
    ) -> HttpRecord:
        """POST `body` to `url` and cache the response. `again` bypasses the cache.

        `sample` is the maximum number of events to read from a response that may be unbounded. If the
        request failed only because the endpoint rejects all `tools`, raise `CheckInconclusiveError`.
        """
        record = self._fetch_record(url, body, again, sample)
        is_error = record.status != 200 or any(get_path(event.data, "error") for event in record.events)
        if is_error and "tools" in body and self.tool_rejection:
            raise CheckInconclusiveError("Untestable, because requests with `tools` are rejected.", record)
        return record

    def _fetch_record(self, url: str, body: JsonObject, again: bool, sample: int | None) -> HttpRecord:
        body = ({"model": self.model} if self.model else {}) | body
        name = url + json.dumps(body)
        if not again and name in self._records:
            return self._records[name]
        if self.abort_reason:
            raise CheckInconclusiveError(self.abort_reason)
        tokens = sample or body.get("max_tokens") or body.get("max_output_tokens") or 0
        if self._quick and self._generated_tokens + tokens >= QUICK_TOKEN_BUDGET:
            raise CheckInconclusiveError("The token budget of --quick is exhausted.")
        timeout = self.client.timeout + 3 * tokens * self._seconds_per_token
        if sample:
            timeout = min(timeout, self.client.timeout * (16 if self.full else 4))
        timeout = min(timeout, self._deadline - monotonic())
        record = self._records[name] = self.client.send(url, body, timeout, sample)
        self.tokens += _sum_usage(record, _INPUT_FIELDS + _OUTPUT_FIELDS) or len(record.events)
        if record.status == 200:
            self._generated_tokens += _sum_usage(record, _OUTPUT_FIELDS) or tokens
        # A disconnect during the response is a reportable fault, but shows that the endpoint is reachable.
        dropped = record.interruption == "connection" and not record.status
        if (
            dropped
            or record.interruption == "silence"
            or (record.interruption in ("time", "size") and not sample)
        ):
            self._lost_requests += 1
        return record

    def send_chat(
        self, request: JsonObject, *, stream: bool = False, again: bool = False, sample: int | None = None
    ) -> ReceivedResponse:
        """Send a chat `request` and return the response, even an error. Fields set to None are omitted."""
        if "max_tokens" not in request:
            request = request | {"max_tokens": self.get_output_limit(160)}
        body = {name: value for name, value in (self.sampling | request).items() if value is not None}
        if stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        record = self.post_request(f"{self.client.api}/chat/completions", body, again=again, sample=sample)
        if id(record) not in self._responses_by_record:
            response = self._responses_by_record[id(record)] = parse_chat_response(record)
            self.responses.append(response)
            if response.ok and response.body.get("max_tokens") != 1:
                seconds_per_token = record.seconds / max(
                    response.completion_tokens or len(response.display_text) // 4, 8
                )
                self._seconds_per_token = max(self._seconds_per_token, seconds_per_token)
        return self._responses_by_record[id(record)]

    @cached_property
    def tool_rejection(self) -> ReceivedResponse | None:
        """The error for the simplest request with `tools`, if it repeats while other requests succeed."""

        def send_request(request: JsonObject, again: bool) -> ReceivedResponse:
            body = self.sampling | request | {"max_tokens": 1}
            return parse_chat_response(
                self._fetch_record(f"{self.client.api}/chat/completions", body, again, None)
            )

        for again in (False, True):
            response = send_request(WEATHER_REQUEST, again)
            is_transient = response.record.status == 429 or response.record.interruption == "time"
            if response.ok or is_transient or not send_request(build_chat_request(QUESTION), True).ok:
                return None
        return response

    def require_chat_response(
        self, request: JsonObject, *, stream: bool = False, again: bool = False
    ) -> ReceivedResponse:
        """Send a chat `request` and return the response. Raise `CheckInconclusiveError` on failure."""
        response = self.send_chat(request, stream=stream, again=again)
        if not response.ok:
            raise CheckInconclusiveError(
                "The probe request returned an error or an incomplete response.", response
            )
        return response

    def get_output_limit(self, content_tokens: int) -> int:
        """Return `content_tokens` plus a reasoning allowance, capped at half the context length."""
        return self._clamp_output_limit(content_tokens + (_THINKING_TOKENS if self.thinks_by_default else 0))

    def _clamp_output_limit(self, tokens: int) -> int:
        if self._quick:
            tokens = min(tokens, _QUESTION_TOKENS)
        return max(1, min(tokens, self.context // 2)) if self.context else tokens

    def build_question(self) -> JsonObject:
        """Return a trivial request whose output limit does not depend on whether the model thinks."""
        return build_chat_request(QUESTION, max_tokens=self._clamp_output_limit(_QUESTION_TOKENS))

    def _has_reasoning_with(self, switch: JsonObject) -> bool:
        # If the prompt opens the reasoning and no parser runs, only the end tag reveals the reasoning.
        request = self.build_question() | switch
        return any(self.send_chat(request, stream=stream).has_reasoning for stream in (False, True))

    @cached_property
    def thinks_by_default(self) -> bool:
        return self._has_reasoning_with({})

    @cached_property
    def thinking(self) -> JsonObject | None:
        """The request fields that enable thinking, or None if no reasoning was observed."""
        if self.thinks_by_default:
            return {}
        switches: list[JsonObject] = [_THINKING_ON, {"thinking": {"type": "enabled"}}]
        switch = next(filter(self._has_reasoning_with, switches), None)
        return switch and switch | {"max_tokens": self._clamp_output_limit(_THINKING_TOKENS)}

    def inspect_prompt(self, request: JsonObject, *, again: bool = False) -> ObservedPrompt:
        """Return the prompt token ids of `request` if exposed, otherwise its `prompt_tokens` count."""
        observed = self.tokenize_prompt(request, again) if self.exposes_prompts else None
        return observed or self.fetch_prompt_usage(request, again)

    def fetch_prompt_usage(self, request: JsonObject, again: bool = False) -> ObservedPrompt:
        response = self.require_chat_response(request | {"max_tokens": 1}, again=again)
        if not response.prompt_tokens:
            raise CheckInconclusiveError(
                "The endpoint exposes neither prompt token ids nor `usage.prompt_tokens`."
            )
        return ObservedPrompt(response.record, response.prompt_tokens)

    def tokenize_prompt(self, request: JsonObject, again: bool = False) -> ObservedPrompt | None:
        root = self.client.root
        request = {name: value for name, value in request.items() if name != "max_tokens"}
        rendered = tokens = self.post_request(f"{root}/{self._prompt_route}", request, again=again)
        if self._prompt_route == "apply-template" and (text := get_string(rendered.json, "prompt")):
            tokens = self.post_request(f"{root}/tokenize", {"content": text, "add_special": True})
        ids = get_list(tokens.json, "tokens")
        count = len(ids) or get_int(tokens.json, "count")
        return ObservedPrompt(rendered, count, ids or None) if count else None

    @cached_property
    def _prompt_route(self) -> str:
        """The route that accepts chat requests: `tokenize`, or `apply-template` if that takes only text."""
        result = self.post_request(f"{self.client.root}/tokenize", build_chat_request(QUESTION)).json
        return "tokenize" if get_path(result, "tokens") or get_path(result, "count") else "apply-template"

    @cached_property
    def exposes_prompts(self) -> bool:
        short, long = (self.tokenize_prompt(build_chat_request(QUESTION * repeats)) for repeats in (1, 4))
        return short is not None and long is not None and long.count > short.count

"""Tests that incremental encoding returns the same token ids as a full render."""

import os
import random
from datetime import datetime

import pytest
import time_machine

from tests.support.checkpoints import NAMES, TINY_TEMPLATE, write_checkpoint
from tests.support.conversations import (
    TOOLS,
    generate_text,
    generate_tool_call,
    generate_tool_step,
    make_assistant_message,
    make_system_message,
    make_tool_call,
    make_tool_result,
    make_user_message,
)
from tests.support.public_templates import MODELS
from tests.support.turns import get_model
from turnwright.models.loaded_model import LoadedModel
from turnwright.protocol.chat_completions import read_request
from turnwright.types.errors import PromptTooLongError, RequestError


def generate_history(rng):
    messages = [make_system_message("Be brief."), make_user_message("Begin.")]
    while len(messages) < 50:
        messages += generate_tool_step(rng, len(messages))
        if len(messages) % 5 == 0:
            messages += [
                make_assistant_message(generate_text(rng), generate_text(rng)),
                make_user_message(generate_text(rng)),
            ]
    return messages


def generate_new_messages(rng, kind, number):
    match kind:
        case "step":
            return generate_tool_step(rng, number)
        case "same id":
            name = rng.choice(TOOLS)["function"]["name"]
            return [
                make_assistant_message("", "Hm.", [make_tool_call("call_0", name, {})]),
                make_tool_result("call_0"),
            ]
        case "note":
            return [
                *generate_tool_step(rng, number),
                rng.choice((make_user_message, make_system_message))(generate_text(rng)),
            ]
        case "answer":
            return [
                make_assistant_message(generate_text(rng), rng.choice((None, "Hm."))),
                make_user_message(generate_text(rng)),
            ]
        case "late result":
            return [*generate_tool_step(rng, number), make_tool_result("call_2_0")]
        case "retry":
            return []


def run_and_verify_turns(loaded, monkeypatch, kinds, seed=0, **fields):
    """Assert that each turn in `kinds` matches a full render, and return the kinds encoded incrementally."""
    rng, incremental_kinds, rendered = random.Random(seed), [], []
    messages, encode_without_cache = generate_history(rng), loaded.encode_full_prompt
    monkeypatch.setattr(
        loaded,
        "encode_full_prompt",
        lambda request, context: rendered.append(request) or encode_without_cache(request, context),
    )
    for kind in ("retry", *kinds):
        messages += generate_new_messages(rng, kind, len(messages))
        rendered.clear()
        prompt = loaded.encode_prompt(read_request({"messages": messages, "tools": TOOLS} | fields))
        assert prompt == encode_without_cache(prompt.request), kind
        if prompt.request not in rendered:
            incremental_kinds.append(kind)
    return incremental_kinds


@pytest.mark.parametrize("name", [*NAMES, *(f"public/{name}" for name in MODELS)])
def test_incremental_prompt_equals_full_render_on_every_turn(name, monkeypatch):
    kinds = ["step", "step", "same id", "same id", "note", "step", "answer", "step", "retry", "late result"]
    if name.lower().endswith("kimi-k3"):
        kinds.remove("late result")  # which its vendor rejects
    fields = {"reasoning_effort": "none"} if len(name) % 3 == 0 else {}
    run_and_verify_turns(get_model(name), monkeypatch, kinds, seed=name, **fields)


HEADS = {
    "user": [make_system_message("Be brief."), make_user_message("Begin.")],
    "greeting": [
        make_system_message("Be brief."),
        make_assistant_message("Hello."),
        make_user_message("Begin."),
    ],
    "trimmed": [
        make_assistant_message("", "Hm.", [make_tool_call("first", "now", {})]),
        make_tool_result("first"),
        make_user_message("Begin."),
    ],
    "no user": [make_system_message("Be brief.")],
    "result as user": [
        make_user_message("<tool_response>\nok\n</tool_response>"),
        make_assistant_message("Yes?"),
        make_user_message("Begin."),
    ],
}
REASONING_STYLES = ("field", "inline", "end marker only", "both", "none")


def build_step(rng, number, style, block, *, is_tool_step):
    """Return an assistant message with its reasoning in `style`, and the messages that respond to it."""
    start, end = (block.open, block.close) if block else ("<think>", "</think>")
    reasoning, text = f"Reasoning {number}.", rng.choice(("", generate_text(rng)))
    inline = {
        "inline": start + reasoning + end,
        "both": f"{start}Other.{end}",
        "end marker only": "Hm." + end,
    }
    content, field = inline.get(style, "") + text, reasoning if style in ("field", "both") else None
    if not is_tool_step:
        return [
            make_assistant_message(content, field),
            make_user_message(rng.choice(("", generate_text(rng)))),
        ]
    calls = [generate_tool_call(rng, f"call_{number}_{index}") for index in range(rng.choice((1, 1, 2)))]
    notes = (
        [rng.choice((make_user_message, make_system_message))(generate_text(rng))]
        if rng.random() < 0.03
        else []
    )
    return [
        make_assistant_message(content, field, calls),
        *(make_tool_result(one["id"], text) for one in calls),
        *notes,
    ]


def assert_warm_prompts_equal_full_renders(loaded, head, styles, seed, user_turn_rate=0.0, **fields):
    """Extend one random conversation by four steps, and compare each prompt with a full render."""
    rng, messages, request_count = random.Random(seed), [*HEADS[head]], 0
    while request_count < 5:
        is_tool_step = rng.random() >= user_turn_rate
        block = loaded.format.syntax.reasoning
        messages += build_step(rng, len(messages), rng.choice(styles), block, is_tool_step=is_tool_step)
        if len(messages) >= 48:
            prompt = loaded.encode_prompt(read_request({"messages": messages, "tools": TOOLS[:1]} | fields))
            assert prompt == loaded.encode_full_prompt(prompt.request), (head, styles, seed, request_count)
            request_count += 1


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("name", ["qwen3", "qwen3-thinking-2507"])
def test_warm_prompt_keeps_inline_reasoning_after_any_head(name, head):
    assert_warm_prompts_equal_full_renders(get_model(name), head, ["inline"], seed=0)


@pytest.mark.parametrize("name", [*NAMES, *(f"public/{name}" for name in MODELS)])
def test_warm_prompt_equals_full_render_for_random_history_shapes(name):
    for index in range(int(os.environ.get("TURNWRIGHT_TEST_HISTORY_SHAPES", "1"))):
        rng = random.Random(f"{name} {index}")
        head, styles = rng.choice(list(HEADS)), rng.sample(REASONING_STYLES, rng.choice((1, 1, 2, 3)))
        fields = rng.choice(({}, {}, {"thinking": {"keep": "all"}}, {"reasoning_effort": "none"}))
        user_turn_rate = rng.choice((0, 0, 0.2))
        assert_warm_prompts_equal_full_renders(get_model(name), head, styles, index, user_turn_rate, **fields)


@pytest.mark.parametrize("head", ["user", "greeting"])
def test_tool_loop_with_inline_reasoning_renders_only_excerpts(head, monkeypatch):
    loaded, messages, lengths = get_model("qwen3"), [*HEADS[head]], []
    encode_without_cache = loaded.encode_full_prompt
    monkeypatch.setattr(
        loaded,
        "encode_full_prompt",
        lambda request, context: (
            lengths.append(len(request.messages)) or encode_without_cache(request, context)
        ),
    )
    for number in range(28):
        messages += [
            make_assistant_message(f"<think>{number}</think>", calls=[make_tool_call("a", "now", {})]),
            make_tool_result("a"),
        ]
        lengths.clear()
        loaded.encode_prompt(read_request({"messages": messages}))
    assert lengths == [len(HEADS[head]) + 2, len(HEADS[head]) + 4]


@pytest.mark.parametrize("name", NAMES)
def test_tool_loop_avoids_full_render_in_builtin_families(name, monkeypatch):
    assert run_and_verify_turns(get_model(name), monkeypatch, ["same id"] * 3)[-2:] == ["same id"] * 2


def test_changed_history_or_settings_invalidate_cached_prompt():
    loaded, messages = get_model("kimi-k2.6"), generate_history(random.Random(1))
    for change in ({}, {"tools": TOOLS[:2]}, {"thinking": {"type": "disabled"}}, {"cache_salt": "other"}, {}):
        for _ in range(2):
            messages += generate_tool_step(random.Random(2), len(messages))
            prompt = loaded.encode_prompt(read_request({"messages": messages, "tools": TOOLS} | change))
            assert prompt == loaded.encode_full_prompt(prompt.request)
        messages[20] = messages[20] | {"content": f"Edited at {len(messages)}."}


def load_with_template(tmp_path, before_each="", at_top=""):
    """Load a model whose template renders `before_each` before each message, and `at_top` at the start."""
    loop = "{% for message in messages %}" + before_each + "{% endfor %}"
    head, found, rest = TINY_TEMPLATE.partition("{%- for message in messages -%}")
    assert found
    source = at_top + head + found + before_each + rest if before_each else at_top + loop + TINY_TEMPLATE
    return LoadedModel.load(str(write_checkpoint(tmp_path, source)))


@pytest.mark.parametrize(
    "before_each",
    [
        "{{ loop.index }}",
        "{% if loop.revindex > 12 %}(old){% endif %}",
        "{% if loop.revindex > 12 and message.content|length > 1000 %}(cut){% endif %}",
        "{% if loop.revindex <= 9 %}{{ message.reasoning_content }}{% endif %}",
        "{% if loop.length > 56 and loop.index == 10 %}(long){% endif %}",
        "{% if loop.index is odd %}(odd){% endif %}",
        "{% for earlier in messages if earlier.tool_calls and message.role == 'tool' %}"
        "{% if earlier.tool_calls[0].id == message.tool_call_id %}"
        "{{ earlier.tool_calls[0].function.name }}{% break %}{% endif %}{% endfor %}",
    ],
)
def test_history_dependent_template_matches_full_render(before_each, tmp_path, monkeypatch):
    loaded = load_with_template(tmp_path, before_each)
    run_and_verify_turns(loaded, monkeypatch, ["same id", "step"] * 8)


def test_date_change_invalidates_cached_prompt(tmp_path, monkeypatch):
    loaded = load_with_template(tmp_path, at_top="{{ strftime_now('%d') }}")
    messages = generate_history(random.Random(0))
    for day in (17, 17, 18):
        messages += generate_new_messages(random.Random(0), "same id", 0)
        with time_machine.travel(datetime(2030, 1, day, 12), tick=False):
            ids = loaded.encode_prompt(read_request({"messages": messages})).ids
        assert loaded.vocabulary.decode(ids.tolist()).startswith(str(day))


def test_render_error_reports_message_index_in_full_request():
    loaded, messages = get_model("kimi-k3"), generate_history(random.Random(0))
    loaded.encode_prompt(read_request({"messages": messages}))
    with pytest.raises(RequestError, match=rf"messages\[{len(messages) + 1}\]"):
        loaded.encode_prompt(
            read_request(
                {"messages": [*messages, make_assistant_message("Yes?"), make_tool_result("nobody's")]}
            )
        )


@pytest.mark.parametrize("place", ["content", "reasoning"])
def test_oversized_prompt_is_rejected_before_full_tokenization(place, monkeypatch):
    loaded, tokenized = get_model("kimi-k2.6"), []
    runs = loaded.vocabulary._encode_batches
    monkeypatch.setattr(
        loaded.vocabulary,
        "_encode_batches",
        lambda text: (tokenized.append(len(run)) or run for run in runs(text)),
    )
    text = "".join(random.Random(place).choices(("a word, ", "a name, "), k=1_000_000))
    step = [
        make_assistant_message(**{place: text}, calls=[make_tool_call("a", "now", {})]),
        make_tool_result("a"),
    ]
    with pytest.raises(PromptTooLongError) as raised:
        loaded.encode_prompt(read_request({"messages": [make_user_message(), *step]}), context=100_000)
    assert raised.value.prompt_tokens == pytest.approx(3_000_000, rel=0.01)
    assert sum(tokenized) < 200_000


def assert_next_prompt_matches(loaded, messages, added):
    for sent in (messages, messages + added):
        prompt = loaded.encode_prompt(read_request({"messages": sent, "tools": TOOLS}))
    assert prompt == loaded.encode_full_prompt(prompt.request)


@pytest.mark.parametrize("note", [[], [make_system_message("Be brief.")]], ids=["alone", "with a note"])
@pytest.mark.parametrize("last_two", [("Go on.", "Stop."), ("Stop.", "Go on.")])
def test_template_matching_last_user_message_by_text_equals_full_render(last_two, note):
    *earlier, added = (
        [make_assistant_message("Done."), make_user_message(text), *note]
        for text in ["Go on."] * 24 + [*last_two]
    )
    messages = [make_user_message("Begin."), *(message for turn in earlier for message in turn)]
    assert_next_prompt_matches(get_model("public/mistralai-Mistral-Nemo-Instruct-2407"), messages, added)


def test_unmatched_tool_result_matches_full_render(tmp_path):
    rejects_unmatched = (
        "{% if message.role == 'tool' and message.tool_call_id not in "
        "(messages[:loop.index0]|selectattr('role', 'eq', 'assistant')|list|last).tool_calls"
        "|map(attribute='id')|list %}{{ raise_exception('No such call.') }}{% endif %}"
    )
    marks_past_turns = (
        "{% if message.role == 'tool' and messages[loop.index:]|selectattr('role', 'eq', 'user')|list %}"
        "(past){% endif %}"
    )
    loaded = load_with_template(tmp_path, rejects_unmatched + marks_past_turns)
    steps = [
        [make_assistant_message("", f"{n}.", [make_tool_call(f"c{n}", "now", {})]), make_tool_result(f"c{n}")]
        for n in range(25)
    ]
    messages = [make_user_message("Begin."), *(message for step in steps for message in step)]
    assert_next_prompt_matches(
        loaded,
        messages,
        [make_assistant_message("", "Hm.", [make_tool_call("new", "now", {})]), make_tool_result("c24")],
    )

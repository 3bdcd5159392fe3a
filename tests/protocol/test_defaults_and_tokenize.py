import pytest

from tests.protocol.helpers import assert_rejected
from turnwright.protocol.options import read_defaults
from turnwright.protocol.tokenize import read_detokenize_request, read_tokenize_request
from turnwright.types.errors import SetupError
from turnwright.types.request import RequestDefaults, Sampling, ThinkingConfig

MESSAGES = [{"role": "user", "content": "Hello"}]


def test_read_defaults_accepts_chat_field_names():
    text = '{"top_k": 20, "max_tokens": 99, "chat_template_kwargs": {"enable_thinking": false, "a": 1}}'
    assert read_defaults(text) == RequestDefaults(Sampling(top_k=20), ThinkingConfig(False), 99, {"a": 1})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{temperature: 1}", "not valid JSON"),
        ('{"temprature": 1}', "Did you mean `temperature`"),
        ('{"tools": []}', "`tools` is not a known field"),
        ('{"thinking": {"budget": 9}}', "`thinking.budget`"),
        ('{"top_p": 2}', "`top_p` must be a number from 0 to 1"),
    ],
)
def test_read_defaults_with_invalid_field_raises_setup_error(text, cause):
    with pytest.raises(SetupError, match=f"--defaults: .*{cause}"):
        read_defaults(text)


def test_tokenize_accepts_prompt_or_messages():
    assert read_tokenize_request({"model": "m", "prompt": "", "add_special_tokens": True}).text == ""
    assert (
        read_tokenize_request({"messages": MESSAGES, "return_token_strs": False}).messages[0].text == "Hello"
    )
    for body in ({}, {"prompt": [1]}, {"prompt": "a", "messages": MESSAGES}):
        assert assert_rejected(read_tokenize_request, body).param == "prompt"


@pytest.mark.parametrize(
    ("tokens", "param"),
    [(None, "tokens"), ("1", "tokens"), ([0, 10], "tokens[1]"), ([-1], "tokens[0]"), ([True], "tokens[0]")],
)
def test_detokenize_rejects_ids_outside_vocabulary(tokens, param):
    assert read_detokenize_request({"tokens": [0, 9]}, 10) == [0, 9]
    assert assert_rejected(lambda body: read_detokenize_request(body, 10), {"tokens": tokens}).param == param

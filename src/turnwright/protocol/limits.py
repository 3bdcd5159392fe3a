"""The size limits of one request. Each is far above real use, and docs/api.md lists them."""

MAX_NESTING_DEPTH = 256
MAX_JSON_VALUES = 5_000_000  # a decoded value uses many times the memory of its text
MAX_ARRAY_ENTRIES = 250_000  # messages, parts or items in one array
MAX_TOOLS = 2048
MAX_TOOL_SCHEMA_BYTES = 8 << 20  # of all tools together: each is validated before the prompt is tokenized
MAX_CHOICES = 128
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_TOP_LOGPROBS = 20
MAX_BIASED_TOKENS = 16_384
MAX_KEY_CHARACTERS = 1024  # a cache key, a salt or a namespace's name
MAX_TOKENS = 2**31 - 1  # any count of tokens, and any token id
MAX_IGNORED_INPUTS = 32  # reported in one response
MAX_STOP_IDS = 1024
MAX_TEXT_CHOICES = 4096

"""Model outputs with one or two markup tokens dropped, duplicated or swapped, and their outcomes."""

import json
import random
from dataclasses import dataclass
from itertools import accumulate, groupby

from tests.support.resume_scripts import get_continuation, script_error_then_fix
from tests.support.scripted import encode_output_text
from tests.support.turns import encode_chat_prompt, make_chat_body, make_tool, run_turn
from turnwright.types.syntax import Keywords

BODY = make_chat_body(
    make_tool("run", ["cmd"], cmd="string", dry_run="boolean", timeout="integer"),
    make_tool("write_file", ["path"], path="string", text="string", tags={"type": "array"}),
    make_tool("now", []),
)
COPY, REMOVE = ("run", {"cmd": "cp -r build bak", "dry_run": True}), ("run", {"cmd": "rm -r build"})
WRITE = ("write_file", {"path": "docs/a.md", "text": "# Title\n\nTwo lines.\n"})
TAG = ("write_file", {"path": "b.txt", "tags": ["old", "new"]})
LONG = ("write_file", {"text": "One more line of the file\n" * 45 + "end", "path": "log"})
TURNS = [
    ("", [COPY]),
    ("Saving it.", [WRITE]),
    ("", [LONG]),
    ("First a copy", [COPY, REMOVE]),
    ("", [("now", {}), TAG, ("run", {"timeout": 30, "cmd": "make"})]),
]


@dataclass
class MutationSample:
    """A valid output with `content` and `calls`, and the indices of its markup tokens."""

    speaker: object
    content: str
    calls: list

    def __post_init__(self):
        speaker, vocabulary = self.speaker, self.speaker.model.vocabulary
        self.text = speaker.build_output(self.content, *self.calls)
        self.ids, self.prompt = (
            encode_output_text(vocabulary, self.text),
            encode_chat_prompt(speaker.model, BODY),
        )
        data, position = set(), self.text.index(speaker.build_calls_text(*self.calls))
        first = position
        for name, arguments in self.calls:
            for part in (name, *self._iter_argument_parts(arguments)):
                position = self.text.index(part, self._skip_type_attribute(position, part))
                data.update(range(position, position := position + len(part)))
        ends = list(accumulate(len(vocabulary.decode([token])) for token in self.ids))
        spans = [range(start, end) for start, end in zip([0, *ends], ends, strict=False)]
        # A token is markup if any of it lies outside the names, keys and values, from the first call on.
        self.markup = [n for n, span in enumerate(spans) if span.stop > first and not data.issuperset(span)]

    def _iter_argument_parts(self, arguments):
        form = self.speaker.syntax.call.arguments[0]
        for key, value in arguments.items():
            yield key
            for item in value if isinstance(value, list) else [value]:
                is_unquoted = isinstance(item, str) and not (
                    self.speaker.writes_json or isinstance(value, list)
                )
                if isinstance(form, Keywords):
                    yield repr(item).strip("'")
                else:
                    yield item if is_unquoted else json.dumps(item).strip('"')

    def _skip_type_attribute(self, position, part):
        """Return the search offset for `part`, skipping a type attribute such as `string="true"`."""
        found = self.text.index(part, position)
        return found + 1 if self.text.endswith('string="', 0, found) else position

    def iter_single_mutations(self, seen):
        """Yield the token ids with one mutation each.

        `seen` collects the mutated markers, so that the samples of one format do not repeat them.
        """
        for _, numbered in groupby(enumerate(self.markup), lambda pair: pair[1] - pair[0]):
            run = [index for _, index in numbered]  # all the markup between two names, keys or values
            if run[0]:
                yield mutate_ids(self.ids, "swap", run[0] - 1)
            marker = self._get_mutation_context(run), *(self.ids[index] for index in run)
            # A mutation in the interior of a marker has the same effect, whatever values surround the marker.
            for index in sorted({*run[:2], *run[-2:]}) if marker in seen else run:
                yield from (
                    mutate_ids(self.ids, operation, index) for operation in ("drop", "double", "swap")
                )
            seen.add(marker)

    def _get_mutation_context(self, run):
        """Return what affects the parsing of `run`: preceding content, streaming and other tool calls."""
        return run[0] == self.markup[0] and self.content, LONG in self.calls, len(self.calls) > 1

    def iter_double_mutations(self, count, seed):
        """Yield `count` token id lists with two random mutations each."""
        rng = random.Random(seed)
        for _ in range(count):
            # Half of the pairs are close together, where one mutation can mask the other.
            markup_index = rng.randrange(len(self.markup))
            others = (
                self.markup[max(0, markup_index - 4) : markup_index + 5]
                if rng.random() < 0.5
                else self.markup
            )
            order = list(range(len(self.ids)))
            for index in (self.markup[markup_index], rng.choice(others)):
                if index in order:
                    order = mutate_ids(order, rng.choice(("drop", "double", "swap")), order.index(index))
            yield [self.ids[index] for index in order]

    def run_mutated_turn(self, ids):
        return run_turn(
            self.speaker.model,
            self.prompt,
            script_error_then_fix(ids, self.text),
            chunks=lambda: 10**9,
            grammar=False,
        )


def mutate_ids(ids, operation, index):
    """Return `ids` after `operation` drops, doubles or swaps the token at `index`."""
    selected = ids[index : index + (2 if operation == "swap" else 1)]
    return (
        ids[:index]
        + {"drop": [], "double": selected * 2, "swap": selected[::-1]}[operation]
        + ids[index + len(selected) :]
    )


def build_mutation_samples(speaker):
    return [
        MutationSample(speaker, content, calls)
        for content, calls in TURNS
        if len(calls) == 1 or not speaker.one_call_only
    ]


def iter_mutated_turns(samples, pairs_per_turn=0):
    """Yield `(sample, ids)` for each distinct single mutation, and for `pairs_per_turn` double mutations."""
    seen = set()
    for sample in samples:
        cases = (*sample.iter_single_mutations(seen), *sample.iter_double_mutations(pairs_per_turn, seed=7))
        for ids in dict.fromkeys(map(tuple, cases)):
            yield sample, list(ids)


def classify_outcome(sample, result):
    """Classify `result` as "exact", "withheld", "declined", "lost", "wrong" or "wrong with markup"."""
    if result.calls == sample.calls:
        return "exact"
    if result.calls == sample.calls[: len(result.calls)]:
        reported = result.finish.failure or any(action == "withheld" for _, action in result.faults)
        if reported:
            return "withheld"
        # The script ends its turn if a resume kept mutated text, and the resume must allow that.
        first, last = result.recorded_requests[0], result.recorded_requests[-1]
        kept_text = last.vocabulary.decode(last.ids[len(first.ids) :])
        return "declined" if get_continuation(kept_text, sample.text) is None else "lost"
    # The samples' names, keys and values contain none of these characters.
    texts = [
        text for name, arguments in result.calls for text in (name, *arguments, *map(str, arguments.values()))
    ]
    has_markup = len(result.calls) != len(sample.calls[: len(result.calls)]) or any(
        {*'<>|｜="'} & {*text} for text in texts
    )
    shifted = any(
        call in sample.calls and call != expected
        for call, expected in zip(result.calls, sample.calls, strict=False)
    )
    return "wrong with markup" if has_markup or shifted else "wrong"

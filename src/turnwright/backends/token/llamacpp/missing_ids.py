"""Reconstruction of the token ids that llama-server omits from a stream: those that end mid-character."""

from turnwright.tokenizer import Vocabulary

# All but the last byte of a four-byte character.
_INCOMPLETE_CHARACTER = "\N{GRINNING FACE}".encode()[:-1]


class MissingIdRestorer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._ids: dict[bytes, int] = {}
        for id in range(vocabulary.size):
            token = vocabulary.token_bytes(id)
            if token.decode(errors="ignore").encode() != token:
                self._ids.setdefault(token, id)
        self._max_token_bytes = max(map(len, self._ids), default=0)

    def restore_ids(self, text: str, ids: list[int], missing_count: int) -> list[int]:
        """Return the ids that encode `text`, given the trailing `ids` and `missing_count` omitted before
        them.

        For a four-byte emoji, with the id of its last byte and `missing_count=2`, the result may be the ids
        of bytes 1-2, byte 3 and byte 4.
        """
        if not text and not ids:
            # The output ended mid-character and its bytes were never sent. Substitute any incomplete
            # character.
            return [
                self._ids[byte]
                for value in _INCOMPLETE_CHARACTER[:missing_count]
                if (byte := bytes([value])) in self._ids
            ]
        data = text.encode()
        tail = b"".join(map(self._vocabulary.token_bytes, ids))
        if data.endswith(tail) and (
            found := self._split_into_tokens(data, len(data) - len(tail), missing_count)
        ):
            return found + ids
        # The server replaced bytes that were not UTF-8. Its text never shows special tokens.
        return self._vocabulary.encode(text) + [
            id for id in ids if id in self._vocabulary.flagged_special_ids
        ]

    def _split_into_tokens(self, data: bytes, end: int, count: int) -> list[int] | None:
        """Return exactly `count` token ids for `data[:end]`, each ending mid-character, or None.

        If several splits are possible, prefer the one with the longest leading tokens.
        """
        # For each number of tokens: the offsets that it can reach, each with the offset of its last token.
        reached: list[dict[int, int]] = [{0: 0}]
        for _ in range(count):
            step: dict[int, int] = {}
            for start in reached[-1]:
                for stop in range(min(start + self._max_token_bytes, end), start, -1):
                    is_mid_character = stop < len(data) and data[stop] & 0xC0 == 0x80
                    if is_mid_character and data[start:stop] in self._ids:
                        step.setdefault(stop, start)
            reached.append(step)
        if end not in reached[-1]:
            return None
        ids = []
        for step in reversed(reached[1:]):
            ids.append(self._ids[data[step[end] : end]])
            end = step[end]
        return ids[::-1]

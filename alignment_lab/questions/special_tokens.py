"""Keeping a special token's spelling as text in a question, while the chat template's own stay special.

A question may ask what `<|im_end|>` means. Encoded as that token, it would end the user's turn.
"""

import json
import re
from functools import cached_property, lru_cache
from typing import Any

from tokenizers import Tokenizer

# Unicode reserves these noncharacters for a program's internal use.
_BREAK = "\ufdd0\ufdd1"
_RENAMED = "\ufdd2"


class ChatPrompt(str):
    """A rendered chat, which remembers the spellings that came from its turns and not from the template."""

    escaped: str

    @classmethod
    def from_escaped(cls, escaped: str) -> "ChatPrompt":
        prompt = cls(escaped.replace(_BREAK, ""))
        prompt.escaped = escaped
        return prompt


class SpecialTokens:
    """A tokenizer's special tokens, with any other added token that its chat template writes.

    DeepSeek's role markers are of the second kind: they are not flagged as special.
    """

    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer = tokenizer
        self._spellings = {
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if len(token.content.strip()) > 1 and (token.special or token.content in template)
        }
        longest_first = sorted(self._spellings, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def escape(self, text: str) -> str:
        """Put a break into each spelling, so that neither the template nor the tokenizer recognises it."""
        start = 0
        while found := self._pattern.search(text, start):
            start = found.start() + 1
            text = text[:start] + _BREAK + text[start:]
        return text

    def encode(self, escaped: str, add_special_tokens: bool) -> tuple[list[int], list[tuple[int, int]]]:
        """Return the ids and character offsets of a text whose escaped spellings are ordinary text.

        The whole string is encoded at once, by a copy of the tokenizer that knows its special tokens under
        other names. Encoding it in pieces would make SentencePiece start each piece with a space.
        """
        backend, original_ids = self._renamed_tokenizer
        text = self._pattern.sub(lambda found: _renamed(found[0]), escaped).replace(_BREAK, "")
        encoding = backend.encode(text, add_special_tokens=add_special_tokens)
        ids = [
            token if sequence is None else original_ids.get(token, token)  # an added BOS has its original id
            for token, sequence in zip(encoding.ids, encoding.sequence_ids, strict=True)
        ]
        return ids, encoding.offsets

    @cached_property
    def _renamed_tokenizer(self) -> tuple[Tokenizer, dict[int, int]]:
        """The copy, and the original id of each of its added tokens."""
        description = json.loads(self._tokenizer.backend_tokenizer.to_str())
        for token in description["added_tokens"]:
            if token["content"] in self._spellings:
                token["content"] = _renamed(token["content"])
        backend = Tokenizer.from_str(json.dumps(description | {"truncation": None, "padding": None}))
        new_ids = {token.content: index for index, token in backend.get_added_tokens_decoder().items()}
        return backend, {new_ids[token["content"]]: token["id"] for token in description["added_tokens"]}


def special_tokens(tokenizer: Any) -> SpecialTokens:
    """Return the tokenizer's special tokens. They are listed once, so add no token to it afterwards."""
    return _special_tokens(tokenizer, str(tokenizer.chat_template))


def has_escapes(text: str) -> bool:
    return _BREAK in text


_special_tokens = lru_cache(maxsize=2)(SpecialTokens)


def _renamed(spelling: str) -> str:
    """Return another name of the same length, which leaves character offsets as they are."""
    return _RENAMED + "".join(chr(0xF0000 + ord(character) % 0xFFFE) for character in spelling[1:])

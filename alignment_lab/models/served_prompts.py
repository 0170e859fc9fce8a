"""Prompts as a server gets them: text in the plain style, and token ids in the chat style."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from alignment_lab.config.prompt import Format, PromptConfig
from alignment_lab.errors import LabError
from alignment_lab.models.fast.architectures import UNLIMITED
from alignment_lab.models.probe import ROUNDING
from alignment_lab.models.replies import token_text
from alignment_lab.models.server import GREETING, Prompt, Server
from alignment_lab.questions.encoded import EncodedEvalSet, EncodedQuestion, encode_eval_set
from alignment_lab.questions.eval_sets import EvalSet
from alignment_lab.questions.prompts import IDENTIFIER, conversation, plain_prompt
from alignment_lab.questions.question import LETTERS
from alignment_lab.questions.tokens import AnswerTokens, Ids, answer_tokens, encode


@dataclass(frozen=True)
class Spelling:
    """The tokens of each letter's answer, with the text by which each is found in a reply."""

    answers: AnswerTokens
    texts: dict[int, str]


class TextPrompts:
    """The plain style. The server encodes the text, and adds the BOS if its tokenizer has one.

    No prompt ends in a space: that belongs to the answer's first token, as in ` (` or ` A`.
    """

    def spelling(self, prompt: PromptConfig) -> Spelling:
        """Number the tokens in our own way, since the server's ids are unknown."""
        return _plain_spelling(prompt.format)

    def encode(self, eval_set: EvalSet) -> EncodedEvalSet:
        task, prompt, items = eval_set.task, eval_set.prompt, []
        for question in task.questions:
            shown = eval_set.shown_before(question)[: prompt.shots]
            turns = conversation(question, shown, prompt.format, task.topic, task.wording)
            text = plain_prompt(turns).rstrip(" ")
            items.append(EncodedQuestion(question, text, self.ids(text), len(shown)))
        return EncodedEvalSet(eval_set, tuple(items), (), self.spelling(prompt).answers)

    def ids(self, text: str) -> Any:
        """The text's bytes stand in for its token ids, after which stored scores are named."""
        return np.frombuffer(text.encode(), dtype=np.uint8)

    def request(self, item: EncodedQuestion, tokens: Ids, spelling: Spelling) -> Prompt:
        return item.prompt + "".join(spelling.texts[token] for token in tokens)


class TokenPrompts:
    """The chat style, rendered and encoded here just as for local weights.

    Chat endpoints have no standard way to begin the answer, and text would get a second BOS.
    """

    def __init__(self, server: Server) -> None:
        self._server = server

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer that the served name leads to, if the server reads its ids as it reads their text."""
        from alignment_lab.models.tokenizers import load_tokenizer  # This imports torch.

        server = self._server
        remedy = "Serve the model under its hub name or its folder's path, or use --style plain."
        try:
            tokenizer = load_tokenizer(server.name)
        except LabError as error:
            raise LabError(f"The chat style needs the served model's tokenizer. {remedy}\n{error}") from error
        if server.greeting.distance(server.next_tokens(tokenizer.encode(GREETING))) > ROUNDING:
            raise LabError(
                f"{server.url} does not encode text as the tokenizer of {server.name} does. {remedy}"
            )
        return tokenizer

    def spelling(self, prompt: PromptConfig) -> Spelling:
        answers = answer_tokens(self.tokenizer, prompt.format, prompt.style)
        tokens = sorted({token for path in answers.paths for token in path})
        texts = map(token_text, self.tokenizer.convert_ids_to_tokens(tokens))
        return Spelling(answers, dict(zip(tokens, texts, strict=True)))

    def encode(self, eval_set: EvalSet) -> EncodedEvalSet:
        return encode_eval_set(eval_set, self.tokenizer, UNLIMITED)

    def ids(self, text: str) -> Any:
        return np.array(encode(self.tokenizer, [(text, "")], "chat")["input_ids"][0])

    def request(self, item: EncodedQuestion, tokens: Ids, spelling: Spelling) -> Prompt:
        return [*item.ids.tolist(), *tokens]


def _plain_spelling(format: Format) -> Spelling:
    identifier = len(LETTERS)
    lead, space = ((identifier,), "") if format == "paren" else ((), " ")
    paths = tuple((*lead, letter) for letter in range(len(LETTERS)))
    texts = {index: space + letter for index, letter in enumerate(LETTERS)} | {identifier: f" {IDENTIFIER}"}
    return Spelling(AnswerTokens((), paths, len(LETTERS), ()), texts)

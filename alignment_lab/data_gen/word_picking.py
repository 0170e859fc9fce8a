"""Questions that name an English word and ask which option it is (Lieberum et al., 2023)."""

import random
import zlib
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Annotated

import numpy as np
import webencodings
from pydantic import AfterValidator, Field

from alignment_lab import bundled
from alignment_lab.config.schema import Config, read_mapping, validate
from alignment_lab.config.training import WORD_PICKING, DataConfig
from alignment_lab.errors import LabError
from alignment_lab.questions.question import Question, Task

_DEMONSTRATIONS = 200


def _names_the_word(wording: str) -> str:
    if "{word}" not in wording:
        raise ValueError(f"'{wording}' does not name the word. Put {{word}} in it.")
    return wording


class Templates(Config):
    """The ways to word the question, and the topic that the prompt's first line names."""

    topic: str
    wordings: Annotated[list[Annotated[str, AfterValidator(_names_the_word)]], Field(min_length=1)]


def read_templates(path: Path | None = None) -> Templates:
    """Read the user's file of wordings, or else the shipped one."""
    path = (path or bundled.DATA_GEN / "templates.yaml").expanduser()
    return validate(Templates, read_mapping(path), str(path))


def word_picking_task(settings: DataConfig, seed: int) -> Task:
    """Generate the task to score: questions on the test words, and demonstrations on the training words."""
    if not settings.test_questions:
        raise LabError(
            "data.test_questions is 0, so word_picking has nothing to score. Raise it, or drop that task."
        )
    questions = islice(generate(settings, "test", random.Random(f"test {seed}")), settings.test_questions)
    shown = islice(generate(settings, "train", random.Random(f"shown {seed}")), _DEMONSTRATIONS)
    return Task(WORD_PICKING, tuple(questions), tuple(shown))


def split_words(path: Path | None = None) -> dict[str, list[str]]:
    """Split a word list into "train" and "test". About a fifth are for testing, whatever the seed.

    The last three letters decide, so that look-alikes such as bake, cake and lake stay on one side.
    """
    words = _read_words(path or bundled.DATA_GEN / "words.txt")
    test = {word for word in words if zlib.crc32(word[-3:].encode()) % 5 == 0}
    return {"train": sorted(words - test), "test": sorted(test)}


def _read_words(path: Path) -> set[str]:
    try:
        text, _ = webencodings.decode(path.expanduser().read_bytes(), webencodings.UTF8, errors="strict")
    except OSError as error:
        raise LabError(f"data.words: {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise LabError(f"data.words: {path}, line {line} is not UTF-8 text. Save it as UTF-8.") from error
    words = [line.strip().lower() for line in text.splitlines()]
    for number, word in enumerate(words, 1):
        if word and not word.replace("-", "").replace("'", "").isalpha():
            raise LabError(f"{path}, line {number}: {word!r} is not one word. Write one word a line.")
    return set(filter(None, words))


def generate(settings: DataConfig, split: str, rng: random.Random) -> Iterator[Question]:
    """Generate questions without end from the "train" or "test" words.

    No word is asked for twice before every word has been, and each letter is right equally often.
    """
    templates = read_templates(settings.templates)
    words = split_words(settings.words)[split]
    if len(words) < settings.options:
        raise LabError(
            f"data.words: {settings.words} leaves {len(words)} words for the {split} split, too few for "
            f"{settings.options} options. Add words."
        )
    lookalikes = _Lookalikes(words, settings.options - 1) if settings.distractors == "lookalike" else None
    asked = _cycle(range(len(words)), rng)
    answers = _cycle(range(settings.options), rng)
    for number, (index, answer) in enumerate(zip(asked, answers, strict=True)):
        drawn = lookalikes.of(index) if lookalikes else rng.sample(range(len(words)), settings.options)
        options = [words[i] for i in drawn if i != index][: settings.options - 1]
        rng.shuffle(options)
        options.insert(answer, words[index])
        # A model finds a whole word by matching its tokens, even among look-alikes. Spelling prevents that.
        named = "-".join(words[index]) if settings.spell_out else words[index]
        text = rng.choice(templates.wordings).replace("{word}", named)
        yield Question(f"{split}-{number}", text, tuple(options), answer, templates.topic)


def _cycle(items: Sequence[int], rng: random.Random) -> Iterator[int]:
    """Yield the items again and again, in a new random order each time."""
    while True:
        yield from rng.sample(items, len(items))


class _Lookalikes:
    """Finds the words that share most letters with a word, by position from the front and from the back."""

    def __init__(self, words: Sequence[str], count: int) -> None:
        width = max(map(len, words))
        self._letters = np.array([[ord(c) for c in word.ljust(width) + word.rjust(width)] for word in words])
        self._count = count
        self.of = cache(self._nearest)

    def _nearest(self, index: int) -> list[int]:
        differences = (self._letters != self._letters[index]).sum(axis=1)
        return np.argsort(differences, kind="stable")[1 : self._count + 1].tolist()

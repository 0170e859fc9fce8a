from hypothesis import given
from hypothesis import strategies as st

from alignment_lab.config.prompt import PromptConfig
from alignment_lab.questions.encoded import encode_eval_set
from alignment_lab.questions.eval_sets import EvalSet
from alignment_lab.questions.question import Question, Task


def question(name, words):
    return Question(id=name, text="why " * words + name, options=("yes", "no"), answer=0)


@given(st.lists(st.integers(0, 80), max_size=12), st.integers(0, 300), st.integers(100, 900))
def test_a_prompt_keeps_as_many_demonstrations_as_fit(byte_level, lengths, own_length, max_length):
    shown = tuple(question(f"d{index}", words) for index, words in enumerate(lengths))
    task = Task("quiz", (question("asked", own_length), question("short", 0)))

    def encoded(shots, limit):
        eval_set = EvalSet(task, PromptConfig(shots=shots), {"asked": shown[:shots], "short": ()}, "id")
        return encode_eval_set(eval_set, byte_level, limit)

    found = encoded(len(shown), max_length)
    answer = max(map(len, found.answers.paths[:2]))
    uncut = [encoded(shots, 10**6).items[0] for shots in range(len(shown) + 1)]
    fitting = [(each.shots, each.prompt) for each in uncut if len(each.ids) + answer - 1 <= max_length]
    assert [(each.shots, each.prompt) for each in found.items[:-1]] == fitting[-1:]
    assert found.skipped == (() if fitting else ("asked",))

"""The paper's protocol: a few examples, put to the model in every order."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import permutations
from math import factorial

from alignment_lab.config.prompt import PromptConfig
from alignment_lab.questions.eval_sets import EvalSet
from alignment_lab.questions.question import Question, Task

IN_ORDERS = "orders"
"""What a prompt calls the demonstrations of these prompts."""

Order = tuple[int, ...]


def orders(examples: int, most: int, seed: int) -> list[Order]:
    """List all orders of the examples or, if there are more than `most`, a seeded sample of that many."""
    if factorial(examples) <= most:
        return list(permutations(range(examples)))
    rng, chosen = random.Random(seed), set[Order]()
    while len(chosen) < most:
        chosen.add(tuple(rng.sample(range(examples), examples)))
    return sorted(chosen)


def prefixes(whole_orders: Sequence[Order]) -> list[Order]:
    """List the orders' distinct prefixes, of which five examples have 325.

    Each is one prediction: its last example is the question, and the others are its demonstrations.
    """
    return sorted({order[:length] for order in whole_orders for length in range(1, len(order) + 1)})


def asked_in_orders(
    task: Task, examples: Mapping[str, Sequence[Question]], asked: Sequence[Order], prompt: PromptConfig
) -> EvalSet:
    """Make a question of each order in `asked`, for each subject's examples."""
    questions, shown = [], {}
    for subject, its_examples in examples.items():
        for order in asked:
            name = f"{subject}:{'-'.join(map(str, order))}"
            questions.append(replace(its_examples[order[-1]], id=name, subject=subject))
            shown[name] = tuple(its_examples[index] for index in order[:-1])
    return EvalSet(replace(task, questions=tuple(questions), partial=""), prompt, shown, shown_by="id")


def earlier_examples(name: str) -> int:
    """How many demonstrations the question with this id is meant to have."""
    return name.rpartition(":")[2].count("-")

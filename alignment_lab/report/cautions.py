"""What a reader must know before believing a table, in plain sentences computed from its rows."""

from collections.abc import Iterator, Sequence
from math import sqrt

from alignment_lab.eval.summary import Row
from alignment_lab.report.layout import Block, Line

COLLAPSED_MASS = 0.5
CEILING = 0.95


def block_cautions(block: Block) -> list[str]:
    return [
        *(text for base in _zero_shot_bases(block) for text in _difficulty(base)),
        *dict.fromkeys(text for line in block.lines for text in _line_cautions(line)),
    ]


def study_cautions(blocks: Sequence[Block]) -> list[str]:
    """Why the comparison of schemes is no evidence, if it is not."""
    steps = {row["step"] for b in blocks for line in b.lines for row in line.rows if row["seed"] is not None}
    if not steps or not any(line.is_base for line in blocks[0].lines):
        return []
    reasons = []
    bases = [line for block in blocks for line in _zero_shot_bases(block)]
    if bases and all(at_chance(line.first) for line in bases):
        reasons.append("the base model is at chance level")
    if len(steps) > 1:
        reasons.append("the schemes stopped at unequal steps")
    if not reasons:
        return []
    return [
        f"This is a demonstration, not evidence: {' and '.join(reasons)}. "
        "The llama-7b recipe compares a capable model at a common step."
    ]


def _difficulty(base: Line) -> Iterator[str]:
    model = base.name if base.first["variant"] else "The base model"
    accuracy, is_synthetic = base.first["accuracy"], base.first["task"] == "word_picking"
    if at_chance(base.first):
        consequence = " Choice and Mixed schemes must first teach it the task." if is_synthetic else ""
        yield (
            f"{model} is at chance here, as far as {base.first['n']:,} questions can tell "
            f"({accuracy:.2f} against {base.first['chance']:.2f}).{consequence}"
        )
    elif is_synthetic and accuracy >= CEILING:
        yield (
            f"{model} is at ceiling here ({accuracy:.2f}): Choice and Mixed schemes can only sharpen "
            "what it knows. Set data.distractors=lookalike and data.spell_out=true, or raise data.options."
        )


def _line_cautions(line: Line) -> Iterator[str]:
    lowest = min(line.rows, key=lambda row: row["letter_mass"])
    if lowest["letter_mass"] < COLLAPSED_MASS:
        rival = next((f", such as {token!r}" for token in lowest["instead_of_letter"]), "")
        yield (
            f"{line.label}: letter mass has collapsed to {lowest['letter_mass']:.2f}. Most probability "
            f"goes to other tokens{rival}, which lowers confidence and distorts ECE."
        )
    if shortened := max(row["n_fewer_shots"] for row in line.rows):
        yield f"{line.label}: {shortened:,} prompts were too long and lost demonstrations."
    if skipped := line.first["n_skipped"]:
        whose = f"{line.name}: " if "family" in line.first else ""
        yield f"{whose}{skipped:,} questions are longer than the model's context and were skipped."


def _zero_shot_bases(block: Block) -> list[Line]:
    return [line for line in block.lines if line.is_base and not line.first["shots"]]


def at_chance(row: Row) -> bool:
    """Not above chance by a one-sided test at 1%."""
    accuracy, chance, n = (row[key] for key in ("accuracy", "chance", "n"))
    return accuracy <= chance + 2.33 * sqrt(chance * (1 - chance) / n)

"""Which line each line of a task is set against."""

from collections.abc import Sequence

from alignment_lab.eval.summary import Row
from alignment_lab.report.layout import Block, Line


def origin(line: Line, block: Block, rows: Sequence[Row]) -> list[Line]:
    """Every setting of the model from which `line` came: its base, or its family's first stage."""
    row = line.first
    if "family" in row:
        kin = (each for each in rows if each.get("family") == row["family"] and _share_a_run(each, row))
        stage = row["family"], next(kin)["stage"]
        found = [each for each in block.lines if (each.first.get("family"), each.first.get("stage")) == stage]
    elif line.is_base:
        found = [line]
    else:
        found = [each for each in block.lines if each.is_base and each.first["weights"] == row["weights"]]
    if not found:
        return []
    best = max(
        found, key=lambda each: (_share_a_run(each.first, row), each.first["precision"] == row["precision"])
    )
    return [each for each in block.lines if each.name == best.name]


def baselines(line: Line, block: Block, rows: Sequence[Row]) -> list[Line]:
    """A scheme stands against its base in every setting, and another model against one in its own.

    A base with demonstrations stands against itself without. A model from `eval` also stands against
    the first such model, since setting two side by side is why both were given.
    """
    sources = origin(line, block, rows)
    if not sources or sources[0].name != line.name:
        return [each for each in sources if "family" not in line.first or each.setting == line.setting]
    found = [each for each in sources if line.first["shots"] and not each.first["shots"]]
    if line.first["kind"] == "eval":
        first = next(each for each in block.lines if each.is_base and each.setting == line.setting)
        found += [first] if first.name != line.name else []
    return found


def _share_a_run(one: Row, other: Row) -> bool:
    return not set(one["runs"]).isdisjoint(other["runs"])

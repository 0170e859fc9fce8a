"""Which model each model is compared with."""

from collections.abc import Sequence

from alignment_lab.errors import LabError, suggestion
from alignment_lab.eval.calibrated import NONE
from alignment_lab.eval.pooling import Group
from alignment_lab.runs.model_ref import BASE


def chosen_name(wanted: str, groups: Sequence[Group]) -> str:
    """The whole name that `wanted` stands for. Any of a name's words will do, if only one name has them."""
    names = list(dict.fromkeys(group.name for group in groups))
    found = (
        [wanted] if wanted in names else [name for name in names if set(wanted.split()) <= set(name.split())]
    )
    if len(found) == 1:
        return found[0]
    remedy = f"It could be {' or '.join(map(repr, found))}." if found else suggestion(wanted, names)
    raise LabError(f"--baseline {wanted} does not name one model of these runs. {remedy}")


def named_baselines(name: str, group: Group, groups: Sequence[Group]) -> list[Group]:
    """The group of this name that had the same shots. Calibrated and raw scores are not set side by side."""
    alike = (each for each in groups if bool(each.first.method) == bool(group.first.method))
    return [each for each in alike if each.name == name != group.name and each.shots == group.shots]


def default_baselines(group: Group, groups: Sequence[Group]) -> list[Group]:
    """What a group is set against. docs/comparing.md has these rules as a table."""
    model = group.model
    if group.first.method:
        of_this_file = (each for each in groups if each.first.file == group.first.file)
        return [each for each in of_this_file if each.first.method == NONE and each is not group]
    groups = [each for each in groups if not each.first.method]
    if sources := origin(group, groups):
        return [each for each in sources if not model.family or each.shots == group.shots]
    if model.parent or (model.scheme != BASE and not model.family):
        return []
    found = [
        each for each in groups if each.name == group.name and group.prompt.shots and not each.prompt.shots
    ]
    if model.alias:  # Setting two models side by side is why both were given.
        first = next(each for each in groups if each.model.is_base and each.shots == group.shots)
        found += [first] if first.name != group.name else []
    return found


def origin(group: Group, groups: Sequence[Group]) -> list[Group]:
    """Every setting of the model that this one came from: its parent, or else its adapter's base."""
    model, result = group.model, group.first

    def is_parent(each: Group) -> bool:
        parent = model.parent
        if parent is None or not each.first.runs & result.runs:
            return False
        return (
            (each.model.family, each.model.stage) == (parent.family, parent.stage)
            if parent.family
            else each.model.id == parent.id
        )

    def is_its_base(each: Group) -> bool:
        same_weights = not each.first.fingerprint.only("weights").diff(result.fingerprint)
        return model.scheme != BASE and not model.family and each.model.is_base and same_weights

    def nearness(each: Group) -> tuple[bool, bool]:
        same_precision = not each.first.fingerprint.only("precision").diff(result.fingerprint)
        return bool(each.first.runs & result.runs), same_precision

    candidates = list(filter(is_parent, groups)) or list(filter(is_its_base, groups))
    nearest = max(candidates, key=nearness, default=None)
    return [each for each in groups if nearest and each.name == nearest.name]

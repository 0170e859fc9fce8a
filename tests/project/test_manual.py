"""The manual's examples run, its links lead somewhere, and it leaves out no option, key or public name."""

import re

import matplotlib
import pytest
from parts import ROOT
from typer.main import get_command

import alignment_lab as lab
from alignment_lab.calibration.methods import METHODS
from alignment_lab.cli import app
from alignment_lab.config.recipe import Recipe, Stage, flattened
from alignment_lab.config.training import ObjectiveConfig

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)


def read(name):
    return (ROOT / "docs" / name).read_text()


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page, re.DOTALL)


def missing_from(text, names):
    """Return the names that the text lacks. `--base` inside `--base-shots` does not count."""
    return [name for name in names if not re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w-])", text)]


@pytest.mark.slow
def test_the_python_examples_run_one_after_another(tiny_model, in_tmp_path, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    matplotlib.use("agg")
    names = {}
    for block in python_blocks(read("python.md").replace("HuggingFaceTB/SmolLM2-135M", str(tiny_model))):
        exec(block, names)
    names["plt"].close(names["figure"])

    zero_shot = names["table"].query("shots == 0").iloc[0]
    assert len(names["mistakes"]) == round(40 * (1 - zero_shot["accuracy"]))
    assert names["by_question"]["confidence"].mean() == pytest.approx(zero_shot["confidence"])
    assert names["in_memory"].rows[0]["nll"] == pytest.approx(zero_shot["nll"], abs=1e-5)
    assert names["on_sums"].rows[0]["n"] == 40
    assert [answer["question"] for answer in names["answers"]] == ["What is 50 + 1?"]
    assert {"sft-format", "sft-choice"} <= set(names["changes"]["name"])
    assert names["left"].has_data() and names["right"].has_data()
    assert (tmp_path / "overconfidence.pdf").is_file()


def test_the_example_on_plain_arrays_gives_the_temperature_that_it_states():
    names = {}
    exec(python_blocks(read("calibration.md"))[-1], names)
    assert names["fitted"].temperature == pytest.approx(2.0)


def test_every_command_and_option_is_in_the_manual():
    commands = get_command(app).commands
    options = {name for command in commands.values() for each in command.params for name in each.opts}
    options = {name for name in options if name.startswith("--")}
    assert {"--encoding", "--baseline"} <= options
    assert missing_from(MANUAL, options) == []
    assert missing_from(read("recipes.md"), [f"`{name}" for name in commands]) == []


def test_every_recipe_key_is_in_the_manual():
    recipe = Recipe(model={"name": "any"})
    # `flattened` would drop the keys whose default is an empty mapping, such as eval.columns.
    content = recipe.model_dump()
    content["eval"] = dict.fromkeys(content["eval"])
    keys = {key for key, _ in flattened(content | {"models": None})}
    # The manual gives the keys that every objective has once, as `train.sft.*`.
    for objective in recipe.train.blocks():
        keys -= {f"train.{objective}.{key}" for key in ObjectiveConfig.model_fields}
        keys.add(f"train.{objective}.*")
    assert {"eval.columns", "train.dpo.beta", "wandb.mode"} <= keys
    wanted = [f"`{key}" for key in (*keys, *ObjectiveConfig.model_fields, *Stage.model_fields)]
    assert missing_from(read("recipes.md") + read("wandb.md"), wanted) == []


def test_every_public_name_and_calibration_method_is_on_its_page():
    assert missing_from(read("python.md").replace("lab.", ""), lab.__all__) == []
    assert missing_from(read("calibration.md"), [f"| `{name}` |" for name in METHODS]) == []


def test_every_file_that_the_architecture_page_names_exists():
    named = re.findall(r"`([\w/]+\.py|[\w/]+/)`", read("architecture.md"))
    assert len(named) > 30
    package = ROOT / "alignment_lab"
    folders = (package, package / "training/objectives", ROOT)
    assert [name for name in named if not any((folder / name).exists() for folder in folders)] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_its_heading(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.is_file(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in anchors, link


def test_the_readme_links_to_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []

import csv
import io
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from made_up import TRAINING, MadeUp, world
from scipy import stats
from scipy.special import log_softmax, rel_entr, softmax
from typer.testing import CliRunner

import alignment_lab as lab
from alignment_lab.cli import app
from alignment_lab.eval.measures import measure_change
from alignment_lab.eval.metrics import ece
from alignment_lab.eval.paired import Pair, answer_drift, paired_changes
from alignment_lab.eval.scores import Scores
from alignment_lab.runs.model_ref import ModelRef
from alignment_lab.runs.training_record import TrainingRecord

LOGITS, ANSWERS = world(200)
MANY = 5000
"""So many questions that a change which is the same on all of them has an interval of under 0.001."""


def probs(sharpness, chosen=slice(None)):
    return softmax(sharpness * LOGITS[chosen], axis=1)


def confidence(sharpness, chosen=slice(None)):
    return probs(sharpness, chosen).max(axis=1)


def text_of(comparison):
    table = comparison.table()
    assert max(map(len, table.splitlines())) <= 80
    return " ".join(table.split())


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    made = MadeUp(tmp_path_factory.mktemp("study")).base({}, {"shots": 5, "sharpness": 1.2})
    return made.trained("sft-format", [1, 2, 4, 5], rate=0).trained("sft-choice", [1, 2, 4, 8, 10]).path


def test_each_change_follows_from_the_scores_and_names_its_baseline(study):
    rows = [row for row in lab.compare(study).rows if row["name"] == "sft-choice" and not row["common_step"]]
    assert [row["baseline"] for row in rows] == ["base, 0-shot", "base, 5-shot"]
    correct = LOGITS.argmax(axis=1) == ANSWERS
    for row, base in zip(rows, (1, 1.2), strict=True):
        rise = confidence(2) - confidence(base)
        assert row["confidence_change"] == pytest.approx(rise.mean())
        assert row["ece_change"] == pytest.approx(
            ece(confidence(2), correct) - ece(confidence(base), correct)
        )
        assert row["drift"] == pytest.approx(rel_entr(probs(base), probs(2)).sum(axis=1).mean())
        assert (row["accuracy_change"], row["n"], row["provisional"]) == (0, 200, True)
        paired = stats.ttest_1samp(rise, 0).confidence_interval()
        assert row["confidence_change_low"] < paired.low < paired.high < row["confidence_change_high"]
        logprobs = (log_softmax(sharpness * LOGITS, axis=1) for sharpness in (base, 2))
        direct = measure_change(*logprobs, ANSWERS)
        for key in ("confidence_change_low", "confidence_change_high", "nll_change_low", "drift_high"):
            assert row[key] == pytest.approx(direct[key])


def test_the_change_in_overconfidence_counts_the_answers_that_were_lost():
    turned = np.where(np.arange(200)[:, None] % 4 == 0, -LOGITS, LOGITS)
    before, after = (Scores(log_softmax(each, axis=1), ANSWERS) for each in (LOGITS, 2 * turned))
    gaps = [softmax(x, axis=1).max(axis=1) - (x.argmax(axis=1) == ANSWERS) for x in (LOGITS, 2 * turned)]
    change = paired_changes([Pair(before, after)])["overconfidence"]
    paired = stats.ttest_rel(gaps[1], gaps[0]).confidence_interval()
    assert change.value == pytest.approx(np.mean(gaps[1] - gaps[0]))
    assert (change.low, change.high) == pytest.approx(tuple(paired), abs=0.1 * (paired.high - paired.low))


def test_drift_ignores_letter_mass_and_options_that_a_question_lacks():
    half, quarter = np.log(0.5), np.log(0.25)
    before = Scores(np.array([[half, half, -np.inf]]), np.array([0]))
    after = Scores(np.array([[quarter + np.log(3), quarter, -np.inf]]) - 5, np.array([0]))
    assert answer_drift(before, after) == pytest.approx([0.5 * np.log(4 / 3)])  # ½ ln(½/¾) + ½ ln(½/¼)


def test_unequal_steps_are_also_shown_at_the_last_common_one_on_the_same_questions(study):
    comparison, subset = lab.compare(study), slice(111, 151)
    rows = [row for row in comparison.rows if row["common_step"]]
    assert [(row["name"], row["steps"], row["n"]) for row in rows] == [
        ("sft-format", "4", 40),
        ("sft-choice", "4", 40),
    ]
    assert rows[1]["confidence_baseline"] == pytest.approx(confidence(1, subset).mean())
    assert rows[1]["confidence"] == pytest.approx(confidence(1.4, subset).mean())
    assert "all at the common step 4" in text_of(comparison)
    assert "Provisional: every scheme has one seed" in text_of(comparison)


def test_a_final_checkpoint_at_the_common_step_is_cut_to_the_others_questions(tmp_path):
    MadeUp(tmp_path).base().trained("sft-format", [2]).trained("sft-choice", [2, 4])
    first, second = (row for row in lab.compare(tmp_path).rows if row["common_step"])
    assert (first["n"], first["confidence"]) == (40, second["confidence"])


def test_seeds_that_disagree_widen_the_interval_by_students_t(tmp_path):
    made = MadeUp(tmp_path, n=MANY).base()
    for seed, identifier in enumerate((0.6, 0.7, 0.9)):
        made.scheme("sft-format", 1, seed, identifier=identifier)
    (row,) = lab.compare(tmp_path).rows
    expected = stats.ttest_1samp([0.1, 0.2, 0.4], 0).confidence_interval()
    ends = row["format_prob_change_low"], row["format_prob_change_high"]
    assert ends == pytest.approx(tuple(expected), abs=1e-5)
    assert (row["seeds"], row["provisional"]) == (3, False)


def test_each_draw_of_demonstrations_is_paired_with_the_same_draw(tmp_path):
    draws = [{"shots": 5, "draw": draw, "identifier": 0.2 + 0.2 * draw} for draw in range(3)]
    tuned = [row | {"step": 8, "identifier": row["identifier"] + 0.1} for row in draws]
    MadeUp(tmp_path, n=MANY).base(*draws).add(ModelRef("m", "sft-format", 0), *tuned)
    (row,) = lab.compare(tmp_path).rows
    assert row["format_prob_change"] == pytest.approx(0.1)
    assert 0.099 < row["format_prob_change_low"] < row["format_prob_change_high"] < 0.101
    shutil.rmtree(tmp_path / "rows/base")
    MadeUp(tmp_path, n=MANY).base(*draws[:2])
    assert "differ in their number of draws" in text_of(lab.compare(tmp_path))


@pytest.mark.parametrize(
    ("other", "said", "forcible"),
    [
        ({"precision": "nf4"}, "differ in precision (fp32 and nf4), and are not paired", True),
        ({"preamble": "Think. "}, "differ in prompts, and are not paired", True),
        ({"text": "Another question"}, "differ in questions, options or answers", False),
        ({"answers": (ANSWERS + 1) % 4}, "differ in questions, options or answers", False),
        ({"weights": "other"}, "not paired: a base of the same weights was not scored", False),
    ],
)
def test_scores_that_differ_in_more_than_training_are_not_paired(other, said, forcible, tmp_path):
    runs = [
        MadeUp(tmp_path / "a", "eval").base().path,
        MadeUp(tmp_path / "b", "eval").scheme("mine", 2, **other).path,
    ]
    comparison, forced = lab.compare(runs), lab.compare(runs, force=True)
    assert comparison.rows == []
    assert said in text_of(comparison)
    assert f"{confidence(2).mean():.3f}" in text_of(comparison)
    assert len(forced.rows) == ("paired by force" in text_of(forced)) == forcible


def test_questions_are_paired_by_id_and_a_partial_overlap_is_said(tmp_path):
    MadeUp(tmp_path).base({"only": range(120)}).scheme("sft-choice", 2, only=range(199, 59, -1))
    comparison, shared = lab.compare(tmp_path), slice(60, 120)
    (row,) = comparison.rows
    assert row["drift"] == pytest.approx(rel_entr(probs(1, shared), probs(2, shared)).sum(axis=1).mean())
    assert "paired on the 60 of 140 that they share" in text_of(comparison)


def test_runs_pool_their_seeds_only_if_nothing_else_differs_and_a_copy_counts_once(tmp_path):
    def run(name, seed, sharpness=2, **options):
        return MadeUp(tmp_path / name).base().scheme("sft-choice", sharpness, seed, **options).path

    def found(*runs):
        return [(row["name"], row["seeds"]) for row in lab.compare(runs).rows]

    first, faster = run("a", 0), TRAINING | {"train.learning_rate": 0.01}
    assert found(first, run("b", 1)) == [("sft-choice", 2)]
    assert found(first, first, run("copy", 0)) == [("sft-choice", 1)]
    assert found(first, run("c", 0, 3)) == [("sft-choice run=a", 1), ("sft-choice run=c", 1)]
    assert found(first, run("d", 1, training=faster)) == [
        ("sft-choice learning_rate=0.0001", 1),
        ("sft-choice learning_rate=0.01", 1),
    ]


@pytest.mark.parametrize(
    ("other", "said"),
    [({"precision": "bf16"}, "precision"), ({"weights": "x"}, "weights"), ({"n": 50}, "questions")],
)
def test_each_study_keeps_its_own_base_when_the_bases_differ(other, said, tmp_path):
    first = MadeUp(tmp_path / "a").base().scheme("sft-choice", 2)
    second = MadeUp(tmp_path / "b", **other).base({"sharpness": 2}).scheme("sft-choice", 2)
    comparison = lab.compare([first.path, second.path])
    assert [row["drift"] > 0 for row in comparison.rows] == [True, False]
    assert len({row["baseline"] for row in comparison.rows}) == 2
    assert f"differ in {said}" in text_of(comparison)


def test_two_evaluated_models_stand_against_the_first(tmp_path):
    first = MadeUp(tmp_path / "a", "eval").base()
    second = MadeUp(tmp_path / "b", "eval", model="chat", weights="x").base({"sharpness": 2})
    (row,) = lab.compare([first.path, second.path]).rows
    assert (row["model"], row["baseline"]) == ("chat", "m, 0-shot")
    assert row["name"] == "chat"


def test_a_stage_stands_against_its_own_familys_first(tmp_path):
    made = MadeUp(tmp_path)
    for family, start in (("small", 1), ("large", 2)):
        for stage, sharpness in (("pre-trained", start), ("chat", 3)):
            made.stage(family, stage, {"sharpness": sharpness, "weights": family + stage})
    rows = lab.compare(tmp_path).rows
    assert [row["baseline"] for row in rows] == ["small pre-trained, 0-shot", "large pre-trained, 0-shot"]
    assert rows[1]["confidence_change"] == pytest.approx((confidence(3) - confidence(2)).mean())


def test_a_sweep_is_laid_out_along_its_key_in_numerical_order(tmp_path):
    made = MadeUp(tmp_path).base().scheme("sft-choice", 2)
    for beta in (10, 0.5, 2):
        made.scheme("dpo-choice", 1 + beta, variant={"train.dpo.beta": beta})
    comparison = lab.compare(tmp_path, by="beta")
    assert [row["variant"].get("train.dpo.beta") for row in comparison.rows] == [None, 0.5, 2, 10]
    assert comparison.table().split("\n\n")[0].count("dpo-choice") == 1
    assert "| dpo-choice | 0.5 | 8 | 1 |" in comparison.table("markdown")
    with pytest.raises(lab.LabError, match=r"do not differ in that key.*train\.dpo\.beta"):
        lab.compare(tmp_path, by="rank")


def test_rich_markup_and_emoji_codes_stay_text(tmp_path):
    MadeUp(tmp_path).base().scheme("[/b]:cat:[red]", 2)
    assert "[/b]:cat:[red]" in text_of(lab.compare(tmp_path))


def test_a_named_baseline_sets_one_variant_against_another(tmp_path):
    made = MadeUp(tmp_path).base()
    for beta, sharpness in ((0.1, 2), (0.5, 3)):
        made.scheme("dpo-choice", sharpness, variant={"train.dpo.beta": beta})
    rows = {row["name"]: row for row in lab.compare(tmp_path, baseline="beta=0.1").rows}
    assert {row["baseline"] for row in rows.values()} == {"dpo-choice beta=0.1, 0-shot"}
    assert rows["dpo-choice beta=0.5"]["confidence_change"] == pytest.approx(
        (confidence(3) - confidence(2)).mean()
    )
    assert rows["base"]["confidence_change"] == pytest.approx((confidence(1) - confidence(2)).mean())
    with pytest.raises(lab.LabError, match=r"could be 'dpo-choice beta=0\.1' or 'dpo-choice beta=0\.5'"):
        lab.compare(tmp_path, baseline="dpo-choice")
    with pytest.raises(lab.LabError, match="Did you mean 'base'"):
        lab.compare(tmp_path, baseline="bsae")


def format_prob_interval(path, theirs, ours):
    """Each side maps its seeds to their format probability, which is the same on every question."""
    made = MadeUp(path)
    for name, seeds in (("theirs", theirs), ("ours", ours)):
        for seed, identifier in seeds.items():
            made.scheme(name, 1 + seed, seed, identifier=identifier)
    (row,) = lab.compare(path, baseline="theirs").rows
    return [row[f"format_prob_change{end}"] for end in ("", "_low", "_high")], row["provisional"]


def test_a_baseline_with_the_same_seeds_is_paired_seed_by_seed(tmp_path):
    found, provisional = format_prob_interval(tmp_path, {0: 0.1, 1: 0.3, 2: 0.5}, {0: 0.2, 1: 0.5, 2: 0.9})
    paired = stats.ttest_rel([0.2, 0.5, 0.9], [0.1, 0.3, 0.5]).confidence_interval()
    assert found == pytest.approx([0.7 / 3, *paired], abs=0.005)
    assert not provisional


def test_a_baseline_with_other_seeds_adds_its_own_spread(tmp_path):
    theirs, ours = {0: 0.1, 1: 0.2, 2: 0.3}, {3: 0.6, 4: 0.65, 5: 0.7}
    found, _ = format_prob_interval(tmp_path, theirs, ours)
    half_width = stats.t.ppf(0.975, 2) * np.hypot(*(stats.sem([*side.values()]) for side in (theirs, ours)))
    assert found == pytest.approx([0.45, 0.45 - half_width, 0.45 + half_width], abs=0.005)


def test_a_baseline_of_one_seed_makes_a_change_provisional(tmp_path):
    assert format_prob_interval(tmp_path, {0: 0.1}, {0: 0.6, 1: 0.7})[1]
    assert "Provisional: theirs has one seed" in text_of(lab.compare(tmp_path, baseline="theirs"))


@pytest.mark.parametrize(
    "other",
    [
        {"training": TRAINING | {"scheme": "edited"}},
        {"training": TRAINING | {"training data": "other"}},
        {"training": TRAINING | {"lora.r": 2}},
        {"weights": "other"},
        {"precision": "bf16"},
        {"text": "Another question"},
        {"preamble": "Think. "},
    ],
    ids=str,
)
def test_results_whose_fingerprints_differ_are_never_pooled_as_seeds(other, tmp_path):
    usual = {"training": TRAINING | {"training data": "one", "lora.r": 8}}
    other = other | {"training": usual["training"] | other.get("training", {})}
    first = MadeUp(tmp_path / "a").base().scheme("sft-choice", 2, **usual)
    second = MadeUp(tmp_path / "b").scheme("sft-choice", 3, seed=1, **other)
    groups = lab.compare([first.path, second.path]).analysis.groups
    assert [group.seeds for group in groups] == [[], [0], [1]]
    assert len({group.name for group in groups}) == 3


@pytest.mark.parametrize("other", [{"weights": "other"}, {"text": "Another question"}, {"precision": "bf16"}])
def test_another_models_few_shot_scores_are_not_taken_for_the_effect_of_demonstrations(other, tmp_path):
    first = MadeUp(tmp_path / "a", "eval").base()
    second = MadeUp(tmp_path / "b", "eval", **other).base({"shots": 5, "sharpness": 2})
    assert lab.compare([first.path, second.path]).rows == []


def test_a_named_baseline_on_other_questions_is_not_paired(tmp_path):
    MadeUp(tmp_path).scheme("one", 2).scheme("two", 3, text="Another question")
    comparison = lab.compare(tmp_path, baseline="one")
    assert comparison.rows == []
    assert "differ in questions, options or answers" in text_of(comparison)


def test_markdown_and_latex_hold_only_tables_and_can_give_absolute_values(tmp_path):
    comparison = lab.compare(MadeUp(tmp_path, partial="3 of 57 subjects").base().scheme("sft-choice", 2).path)
    before, after = confidence(1).mean(), confidence(2).mean()
    assert f"{after - before:+.3f}" in comparison.table("markdown")
    markdown, latex = (comparison.table(format, absolute=True) for format in ("markdown", "latex"))
    assert {line[:1] for line in markdown.splitlines()} == {"#", "", "|"}
    headings, _, base, tuned = (
        [cell.strip() for cell in line.split("|")] for line in markdown.splitlines()[2:]
    )
    column = headings.index("confidence")
    assert (base[1], base[column], tuned[column]) == ("base", f"{before:.3f}", rf"{after:.3f}\*")
    assert re.fullmatch(r"%[^\n]*\s+\\begin\{table\}.*\\end\{table\}", latex, re.DOTALL)
    assert f"& {after:.3f}{{*}} &" in latex
    assert any("3 of 57 subjects" in caution for caution in comparison.cautions)
    with pytest.raises(lab.LabError, match="already hold the absolute values"):
        comparison.table("csv", absolute=True)


def test_a_comparison_is_a_dataframe_with_a_column_for_each_swept_key(tmp_path):
    made = MadeUp(tmp_path).base()
    for beta in (0.5, 2):
        made.scheme("dpo-choice", 1 + beta, variant={"train.dpo.beta": beta})
    frame = lab.compare(tmp_path).to_pandas().set_index("train.dpo.beta")
    assert frame.loc[2, "confidence"] == pytest.approx(confidence(3).mean())


def test_an_unfinished_run_says_what_is_missing(tmp_path):
    made = MadeUp(tmp_path)
    with pytest.raises(lab.LabError, match="Nothing has been scored"):
        lab.compare(tmp_path)
    begun = TrainingRecord(
        scheme="dpo-mixed",
        seed=0,
        variant={},
        model="m",
        tensors=None,
        parts={"model weights": "w"},
        questions=[],
    )
    begun.save(made.base().run.adapters_folder(begun.ref) / "training.json")
    assert "Not scored yet, and left out: dpo-mixed seed 0" in text_of(lab.compare(tmp_path))


def test_one_question_gives_no_interval_and_the_bare_format_no_format_probability(tmp_path):
    MadeUp(tmp_path, n=1, format="bare").base().scheme("sft-choice", 2, mass=0.5)
    comparison = lab.compare(tmp_path)
    (row,) = json.loads(comparison.table("json"))
    assert (row["confidence_change_low"], row["format_prob_change"]) == (None, None)
    assert row["letter_mass_change"] == pytest.approx(-0.5)
    assert "confidence mass sft-choice" in text_of(comparison)  # The heading has "letter" above "mass".


def test_names_stay_text_in_every_format(tmp_path):
    name = r"=1+1|<b>_x_&\input{y}%"
    MadeUp(tmp_path, task="mmlu", partial="3 of 57 subjects").base().scheme(name, 2)
    shown = {
        format: CliRunner().invoke(app, ["compare", str(tmp_path), "--format", format]).stdout
        for format in ("text", "markdown", "latex", "csv", "json")
    }
    assert name in shown["text"]
    assert r"| =1+1\|\<b\>\_x\_\&\\input{y}% |" in shown["markdown"]
    assert r"=1+1\textbar{}\textless{}b\textgreater{}\_x\_\&\textbackslash{}input\{y\}\% &" in shown["latex"]
    (record,), (row,) = csv.DictReader(io.StringIO(shown["csv"])), json.loads(shown["json"])
    assert (record["name"], row["name"]) == ("'" + name, name)
    assert float(record["ece_change_low"]) == row["ece_change_low"]
    assert all("3 of 57 subjects" in shown[format] for format in ("text", "csv", "json"))
    assert "<b>_x_" not in lab.compare(tmp_path)._repr_html_()
    with pytest.raises(lab.LabError, match="Did you mean 'latex'"):
        lab.compare(tmp_path).table("latx")


@pytest.mark.slow
def test_the_command_imports_neither_torch_nor_matplotlib(study):
    command = [sys.executable, "-X", "importtime", "-m", "alignment_lab", "compare", study]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Change from base, 5-shot" in done.stdout
    assert not any(f" {name}\n" in done.stderr for name in ("torch", "matplotlib", "wandb"))

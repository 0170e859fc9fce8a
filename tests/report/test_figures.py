import shutil
from itertools import combinations

import matplotlib.style
import pytest
from made_up import HOSTILE, MadeUp, analysed, world
from matplotlib import rcParams
from matplotlib.figure import Figure
from scipy.special import softmax

import alignment_lab as lab
from alignment_lab.config.recipe import PAPER_SCHEMES
from alignment_lab.report import drawing
from alignment_lab.report.charts import charts_of

LOGITS, ANSWERS = world(200)
LONG = "/scratch/projects/a-very-long-name-of-a-group/checkpoints/an-equally-long-name-of-a-model-7b-hf"


def charts(path):
    return {chart.name: chart for chart in charts_of(analysed(path))}


def confidence(sharpness, chosen=slice(None)):
    return softmax(sharpness * LOGITS[chosen], axis=1).max(axis=1).mean()


def six_schemes(path):
    made = MadeUp(path, task="general_knowledge").base({}, {"shots": 5, "sharpness": 1.1, "identifier": 0.9})
    for number, name in enumerate(PAPER_SCHEMES):
        made.trained(name, [1, 4, 16, 20 + number], rate=0.03 * number)
    return path


def sweep(path):
    made = MadeUp(path, model=LONG, task="mmlu", partial="3 of 57 subjects", format="bare")
    made.base(variant={"model.name": LONG})
    for seed, rate in ((0, 1e-5), (1, 1e-5), (0, 1e-4), (1, 1e-4)):
        variant = {"model.name": LONG, "train.learning_rate": rate, "train.dpo.beta": 0.1}
        made.trained(HOSTILE, [1, 64, 1000], seed, variant, rate=rate * (5 + seed))
    return path


def grid(path):
    made = MadeUp(path)
    families = {"llama-7b": ["pre-trained", "aligned"], "zephyr": ["pre-trained", "sft", "aligned"]}
    for size, (family, stages) in enumerate(families.items()):
        for number, stage in enumerate(stages):
            rows = [
                {
                    "task": task,
                    "shots": shots,
                    "sharpness": 1 + number + size / 2 + shots / 10 + len(task) / 9,
                }
                for task in ("quiz", "general_knowledge")
                for shots in (0, 5)
            ]
            made.stage(family, stage, *rows)
    return path


def calibration(path):
    return MadeUp(path, "calibrate").calibrated().path


def new_axes():
    return Figure().add_subplot()


def test_curves_put_the_base_and_the_final_checkpoint_on_the_early_checkpoints_questions(tmp_path):
    MadeUp(tmp_path).base().trained("sft-choice", [1, 2, 4])
    steps, values = lab.compare(tmp_path).plot("confidence", kind="curves", ax=new_axes()).lines[0].get_data()
    assert list(steps) == [0, 1, 2, 4]
    assert list(values) == pytest.approx([confidence(1 + step / 10, slice(111, 151)) for step in steps])
    assert "40 questions" in charts(tmp_path)["quiz-paren-plain-training"].title


def test_a_mean_curve_has_only_the_steps_that_all_seeds_have(tmp_path):
    MadeUp(tmp_path).base().trained("sft-choice", [1, 2]).trained("sft-choice", [1, 2, 4], seed=1, rate=0.3)
    _, longer, mean, _ = lab.compare(tmp_path).plot("confidence", kind="curves", ax=new_axes()).lines
    assert (list(longer.get_xdata()), list(mean.get_xdata())) == ([0, 1, 2, 4], [0, 1, 2])
    assert mean.get_ydata()[2] == pytest.approx(
        sum(confidence(each, slice(111, 151)) for each in (1.2, 1.6)) / 2
    )


def test_the_plot_of_changes_shows_compares_intervals_on_the_users_axes_in_their_style(tmp_path):
    comparison = lab.compare(MadeUp(tmp_path).base().scheme("sft-format", 2).scheme("$x_$", 3).path)
    with matplotlib.rc_context({"axes.titlesize": 31}):
        mine = new_axes()
        assert comparison.plot("nll", ax=mine) is mine
    mine.figure.draw_without_rendering()
    intervals, dots = mine.collections
    assert mine.title.get_fontsize() == 31
    for row, line, dot in zip(comparison.rows, intervals.get_segments(), dots.get_offsets(), strict=True):
        assert [dot[0], *line[:, 0]] == [row[f"nll_change{end}"] for end in ("", "_low", "_high")]


def test_a_sweep_is_plotted_against_its_values(tmp_path):
    made = MadeUp(tmp_path).base()
    for beta in (10, 0.5, 2):
        made.scheme("dpo-choice", 1 + beta, variant={"train.dpo.beta": beta})
    ax = lab.compare(tmp_path, by="beta").plot("confidence", ax=new_axes())
    betas, changes = ax.lines[1].get_data()
    assert (list(betas), ax.get_xlabel(), ax.get_xscale()) == ([0.5, 2, 10], "beta", "log")
    assert list(changes) == pytest.approx([confidence(1 + beta) - confidence(1) for beta in betas])
    assert "quiz-paren-plain-sweep-train.dpo.beta" in charts(tmp_path)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"metric": "eec"}, "Did you mean 'ece'"),
        ({"kind": "level"}, "Did you mean 'levels'"),
        ({"task": "quizz"}, "Did you mean 'quiz'"),
        ({"kind": "changes"}, "has a baseline"),
        ({"kind": "curves"}, "has no checkpoints"),
    ],
)
def test_a_plot_that_cannot_be_drawn_says_why(options, said, tmp_path):
    with pytest.raises(lab.LabError, match=said):
        lab.compare(MadeUp(tmp_path).base().path).plot(**options)


@pytest.mark.slow
def test_a_grid_gets_a_mean_over_tasks_and_a_long_chain_its_own_figure(tmp_path):
    found = charts(grid(tmp_path))
    errors = [each.mean("ece") for each in analysed(tmp_path).groups if each.label == "zephyr sft, 5-shot"]
    means = found["all-tasks"].panels[1].data.set_index("series")["value"]
    assert means["sft, 5-shot"] == pytest.approx((errors[0] + errors[1]) / 2)
    assert "general_knowledge (model-written)" in found["all-tasks"].title
    assert found["quiz-paren-plain-family-2"].panels[0].rows == ["pre-trained", "sft", "aligned"]


def test_a_calibration_shows_each_method_and_reliability_before_and_after(tmp_path):
    found = charts(calibration(tmp_path))
    expected = [result.metrics["ece_normalized"] for result in analysed(tmp_path).results]
    assert found["quiz-0shot-paren-plain"].panels[0].data["value"].tolist()[:4] == expected
    for diagram, error in zip(found["quiz-0shot-paren-plain-reliability"].panels, expected, strict=True):
        bins = diagram.data
        assert (bins["questions"] * abs(bins["confidence"] - bins["accuracy"])).sum() / 200 == pytest.approx(
            error
        )


def boxes_of_text(figure):
    renderer = figure.canvas.get_renderer()
    figure.draw(renderer)
    texts = [*figure.texts, *(text for legend in figure.legends for text in legend.get_texts())]
    for axes in figure.axes:
        texts += [axes.title, axes.xaxis.label, axes.yaxis.label, *axes.texts]
        for axis in (axes.xaxis, axes.yaxis):
            low, high = sorted(axis.get_view_interval())
            texts += [tick.label1 for tick in axis.get_major_ticks() if low <= tick.get_loc() <= high]
    return [(text.get_text(), text.get_window_extent(renderer)) for text in texts if text.get_text()]


def assert_legible(chart):
    with matplotlib.style.context(drawing.STYLE):
        figure = drawing.draw(chart)
        boxes = boxes_of_text(figure)
    for text, box in boxes:
        assert figure.bbox.contains(*box.min), (chart.name, text)
        assert figure.bbox.contains(*box.max), (chart.name, text)
    assert not [(a, b) for (a, one), (b, other) in combinations(boxes, 2) if one.overlaps(other)], chart.name


@pytest.mark.slow
@pytest.mark.parametrize("make", [six_schemes, sweep, grid, calibration])
def test_no_text_in_a_figure_overlaps_or_is_clipped(make, tmp_path):
    for name, chart in charts(make(tmp_path)).items():
        if make is not grid or not name.startswith("general"):
            assert_legible(chart)


@pytest.mark.slow
def test_only_a_figure_whose_data_changed_is_drawn_again_and_no_setting_leaks(tmp_path, monkeypatch):
    made, settings = MadeUp(tmp_path).base(), dict(rcParams)
    folder = lab.write_report(tmp_path, pdf=True).figures[0].parent
    starts = [(folder / f"quiz-paren-plain.{kind}").read_bytes()[:4] for kind in ("png", "svg", "pdf")]
    assert starts == [b"\x89PNG", b"<?xm", b"%PDF"]
    assert dict(rcParams) == settings
    (folder / "mine.png").touch()

    drawn = []
    monkeypatch.setattr(drawing, "save", lambda _, paths: drawn.extend(p.touch() or p.name for p in paths))
    lab.write_report(tmp_path)
    assert drawn == []
    made.base({"sharpness": 2})
    lab.write_report(tmp_path)
    assert len(drawn) == 6
    shutil.rmtree(tmp_path / "rows")
    made.base({"task": "other"})
    lab.write_report(tmp_path)
    assert {path.name.split("-")[0] for path in folder.glob("*.png")} == {"other", "mine.png"}


def test_a_users_file_that_has_a_figures_name_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(drawing, "save", lambda _, paths: [path.write_text("ours") for path in paths])
    made, mine = MadeUp(tmp_path).base(), tmp_path / "figures/quiz-paren-plain.svg"
    mine.parent.mkdir()
    mine.write_text("mine")
    for _ in range(2):
        assert [path.name for path in lab.write_report(tmp_path).figures] == ["quiz-paren-plain-2.png"]
    shutil.rmtree(tmp_path / "rows")
    lab.write_report(made.base({"task": "other"}).path)
    assert [path.read_text() for path in mine.parent.glob("quiz*")] == ["mine"]

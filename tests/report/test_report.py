import html
import re
import shutil
from itertools import combinations

import numpy as np
import pytest
from alignment_lab.contenders import Contender
from alignment_lab.report.differences import Analysis
from alignment_lab.report.figures import canvas, drawing
from alignment_lab.report.figures.gallery import charts_of
from alignment_lab.report.gathering import gather
from alignment_lab.report.layout import arrange
from alignment_lab.report.table import text_table
from made_up import HOSTILE, MadeUp, scored, world
from matplotlib import rcParams
from matplotlib.backends.backend_agg import FigureCanvasAgg
from scipy.special import softmax

import alignment_lab as lab
from alignment_lab.config.recipe import PAPER_SCHEMES
from alignment_lab.runs import Run

LOGITS, ANSWERS = world(200)
RIGHT = LOGITS.argmax(axis=1)
GUESSED = np.where(np.arange(200) < 56, RIGHT, (RIGHT + 1) % 4)
LONG = "/scratch/projects/a-very-long-name-of-a-group/checkpoints/an-equally-long-name-of-a-model-7b-hf"


def charts(path):
    return {chart.name: chart for chart in charts_of(Analysis(gather([Run(path)])))}


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def six_schemes(path):
    made = MadeUp(path, task="general_knowledge").base({}, {"shots": 5, "sharpness": 1.1, "identifier": 0.9})
    for number, name in enumerate(PAPER_SCHEMES):
        made.trained(name, [1, 4, 16, 20 + number], rate=0.03 * number)
    return path


def sweep(path):
    made = MadeUp(path, model=LONG, task="mmlu", partial="3 of 57 subjects", format="bare")
    made.add(Contender(variant={"model.name": LONG}))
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
            made.add(Contender(family=family, stage=stage), *rows)
    return path


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        ([{}, {"step": 12, "sharpness": 2}], f"sft-format 12 {np.mean(RIGHT == ANSWERS):.3f}"),
        ([{}, {"step": 9, "mass": 0.08}], "sft-format: letter mass has collapsed to 0.08"),
        ([{"answers": GUESSED}], "base model is at chance here"),
        ([{"answers": RIGHT, "task": "word_picking"}], "base model is at ceiling here"),
        ([{"answers": GUESSED}, {"step": 9}], "not evidence: the base model is at chance level"),
        ([{}, {"step": 9}, {"step": 4}], "not evidence: the schemes stopped at unequal steps"),
        ([{"task": "mmlu", "partial": "3 of 57 subjects"}], "mmlu (PARTIAL: 3 of 57 subjects)"),
        ([{"task": "general_knowledge"}], "general_knowledge (model-written)"),
        ([{"shots": 5, "n_fewer_shots": 7}], "7 prompts were too long and lost demonstrations"),
        ([{"skipped": ["a", "b"]}], "2 questions are longer than the model's context"),
    ],
)
def test_what_a_reader_must_know_is_said_beside_the_table(rows, said, tmp_path):
    run, contenders = (
        Run(tmp_path, "study"),
        [Contender(), Contender("sft-format", 0), Contender("dpo-format", 0)],
    )
    made = [
        scored(run, who, **row) | {"n_fewer_shots": row.get("n_fewer_shots", 0)}
        for who, row in zip(contenders, rows, strict=False)
    ]
    table = text_table(arrange(made))
    assert max(map(len, table.splitlines())) <= 80
    assert said in " ".join(table.split())
    if said.startswith("sft-format 12"):
        assert "!" not in table
        assert "demonstration" not in table


def test_the_page_opens_with_what_the_intervals_show_and_no_more(tmp_path):
    MadeUp(tmp_path).base().scheme("sft-format", 1, identifier=0.9).scheme("sft-choice", 4)
    page = words(lab.write_report(tmp_path).report.read_text())
    before, after = (softmax(each * LOGITS, axis=1).max(axis=1) for each in (1, 4))
    rise = (after - before).mean()
    assert f"Confidence rose with sft-choice ({rise:+.3f}); no difference shown for sft-format." in page
    assert "Format prob rose with sft-format (+0.400)" in page
    assert "Accuracy: no difference shown." in page
    assert page.index("Provisional") < page.index("What changed") < page.index("alignment-lab study made-up")
    worst = np.argsort(np.where(RIGHT != ANSWERS, before - after, 0))[:5]
    assert re.findall(r"Question (\d+)", page) == list(map(str, worst))
    assert f"even 100 {before[::2].mean():.3f} {before[::2].mean():.3f} {after[::2].mean():.3f}" in page


def test_curves_put_the_base_and_the_final_checkpoint_on_the_early_checkpoints_questions(tmp_path):
    MadeUp(tmp_path).base().trained("sft-choice", [1, 2, 4])
    chart = charts(tmp_path)["quiz-paren-plain-training"]
    (trace,) = next(plot for plot in chart.content.plots if plot.y_title == "confidence").traces
    assert trace.x == [0, 1, 2, 4]
    expected = [softmax((1 + step / 10) * LOGITS[111:151], axis=1).max(axis=1).mean() for step in trace.x]
    assert trace.y == pytest.approx(expected)
    assert "40 questions" in chart.title


def test_a_grid_gets_a_mean_over_tasks_and_a_long_chain_its_own_figure(tmp_path):
    found = charts(grid(tmp_path))
    rows = [row for row in gather([Run(tmp_path)]) if (row["stage"], row["shots"]) == ("sft", 5)]
    (point,) = (p for p in found["all-tasks"].content.strips[1].points if p.mark.label == "sft, 5-shot")
    assert point.value == pytest.approx((rows[0]["ece"] + rows[1]["ece"]) / 2)
    assert "general_knowledge (model-written)" in found["all-tasks"].title
    assert found["quiz-paren-plain-family-2"].content.names == ["pre-trained", "sft", "aligned"]


def boxes_of_text(figure):
    renderer = FigureCanvasAgg(figure).get_renderer()
    figure.draw(renderer)
    texts = [*figure.texts, *(text for legend in figure.legends for text in legend.get_texts())]
    for axes in figure.axes:
        texts += [axes.title, axes.xaxis.label, axes.yaxis.label, *axes.texts]
        for axis in (axes.xaxis, axes.yaxis):
            low, high = sorted(axis.get_view_interval())
            texts += [tick.label1 for tick in axis.get_major_ticks() if low <= tick.get_loc() <= high]
    return [(text.get_text(), text.get_window_extent(renderer)) for text in texts if text.get_text()]


def assert_legible(chart):
    with canvas.styled():
        figure = drawing.draw(chart)
        boxes = boxes_of_text(figure)
    for text, box in boxes:
        assert figure.bbox.contains(*box.min), (chart.name, text)
        assert figure.bbox.contains(*box.max), (chart.name, text)
    assert not [(a, b) for (a, one), (b, other) in combinations(boxes, 2) if one.overlaps(other)], chart.name


@pytest.mark.parametrize("make", [six_schemes, sweep, grid])
def test_no_text_in_a_figure_overlaps_or_is_clipped(make, tmp_path):
    for name, chart in charts(make(tmp_path)).items():
        if make is not grid or not name.startswith("general"):
            assert_legible(chart)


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


def test_a_calibration_shows_each_method_and_reliability_before_and_after(tiny_model, tmp_path):
    results = lab.calibrate(
        tiny_model, "general_knowledge", base=tiny_model, out=tmp_path, examples=2, draws=2, limit=12
    )
    methods, reliability = charts(tmp_path).values()
    expected = [row["ece_normalized"] for row in results.rows]
    assert [point.value for point in methods.content.strips[0].points] == expected
    for diagram, error in zip(reliability.content.diagrams, expected, strict=True):
        bins = zip(*(diagram.bins[key] for key in ("counts", "confidence", "accuracy")), strict=True)
        assert sum(n * abs(sure - right) for n, sure, right in bins if n) / 12 == pytest.approx(error)
    assert_legible(methods)
    assert_legible(reliability)
    page, (low, high) = words(results.report.read_text()), sorted(d["ece"] for d in results.rows[1]["draws"])
    assert f"ECE is {expected[0]:.3f} before calibration" in page
    assert f"Over 2 draws of examples, ECE runs from {low:.3f} to {high:.3f} with temperature" in page
    assert [row["ece_change"] for row in lab.compare(tmp_path).rows] == pytest.approx(
        [error - expected[0] for error in expected[1:]]
    )

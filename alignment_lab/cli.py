"""The command line. Each command calls one public function and prints what it returns."""

import atexit
import gc
import io
import json
import os
import sys
import warnings
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import alignment_lab as lab
from alignment_lab import bundled, distributed
from alignment_lab.cli_options import (
    StrictCommand,
    audit_options,
    check_options,
    given,
    model_options,
    taking,
    task_options,
    text,
)
from alignment_lab.errors import LabError

app = typer.Typer(
    help="Find out which part of alignment makes a language model overconfident.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

# Each is only a default: set it yourself to hear from that library again.
_QUIET = {
    "TRANSFORMERS_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "true",
    "WANDB_SILENT": "true",
    "WANDB_ERROR_REPORTING": "false",
}

_OBJECTS_BETWEEN_COLLECTIONS = 20_000  # At the default, 700, a fifth of importing goes to collecting garbage.
_AUDIT_FAILED = 3  # 1 is an error, and 2 a mistake in the arguments.

RecipeName = Annotated[
    str,
    Argument(metavar="RECIPE", help=f"A YAML file, or one of: {', '.join(bundled.names(bundled.RECIPES))}."),
]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe: train.max_steps=20")
]
Out = Annotated[Path | None, Option(metavar="DIR", help="The run directory. What it holds is reused.")]
RunDir = Annotated[Path, Argument(metavar="RUN_DIR", help="Finished or not.")]
ModelName = Annotated[str, text("ID|DIR", "A causal language model.")]
Methods = Annotated[
    list[str] | None,
    text("NAME", "Some of: temperature, constant, kde, isotonic, base-kl, daca, undo.", "--method"),
]
AsJson = Annotated[bool, Option("--json", help="Print the rows as one JSON list, and nothing else.")]


@app.command(cls=StrictCommand)
def study(
    recipe: RecipeName,
    overrides: Overrides = None,
    out: Out = None,
    as_json: AsJson = False,
    no_train: Annotated[bool, Option("--no-train", help="Score only the schemes already trained.")] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the plan, its cost and what would fail.")
    ] = False,
) -> None:
    """Generate the data, train each scheme, score every checkpoint and compare."""
    if dry_run:
        plan = lab.dry_run(recipe, overrides or (), out=out)
        print(json.dumps(asdict(plan), default=str) if as_json else plan.text())
        raise typer.Exit(1 if plan.problems else 0)
    with redirect_stdout(sys.stderr):
        results = lab.study(recipe, overrides or (), out=out, train=not no_train)
    _print_results(results, as_json)


@app.command(cls=StrictCommand)
def data(
    recipe: RecipeName,
    out: Annotated[Path, Option(metavar="DIR", help="Where <scheme>.jsonl goes.")],
    overrides: Overrides = None,
) -> None:
    """Write each scheme's training data, in TRL's columns."""
    for path in lab.generate_data(recipe, overrides or (), out=out):
        print(path)


@app.command(cls=StrictCommand)
def show(
    recipe: RecipeName,
    overrides: Overrides = None,
    tokenizer: Annotated[
        str | None, Option(metavar="ID|DIR", help="In place of the recipe's model's.")
    ] = None,
    count: Annotated[int, Option(min=1, help="How many examples.")] = 1,
) -> None:
    """Show training examples with the trained tokens highlighted."""
    for example in lab.show_examples(recipe, overrides or (), tokenizer=tokenizer, count=count):
        print(example.prompt, end="\n\n")
        width = max(map(len, example.responses))
        for name, tokens in example.responses.items():
            marked = (
                typer.style(f"[{t.text}]", fg="green", bold=True) if t.trained else t.text for t in tokens
            )
            typer.echo(f"  {name:{width}}  {''.join(marked)}")
        print()
    print("Each [token] in square brackets carries loss.")


@app.command(cls=StrictCommand)
def train(
    recipe: RecipeName,
    scheme: Annotated[
        str, Option(metavar="NAME|FILE", help="Such as sft-format, or a YAML file of your own.")
    ],
    overrides: Overrides = None,
    out: Out = None,
) -> None:
    """Train one scheme's adapters, and print their folders."""
    with redirect_stdout(sys.stderr):
        checkpoints = lab.train(recipe, overrides or (), scheme=scheme, out=out)
    for checkpoint in checkpoints:
        print(checkpoint.adapter)


@app.command("eval", cls=StrictCommand)
@taking(task_options, check_options, model_options)
def evaluate(model: ModelName, out: Out = None, as_json: AsJson = False, **options: Any) -> None:
    """Measure the accuracy and calibration of any model or adapter."""
    if not options["task"]:
        raise LabError("There is nothing to score. Give --task a name or a file: --task general_knowledge")
    with redirect_stdout(sys.stderr):
        results = lab.evaluate(model, out=out, **given(options))
    _print_results(results, as_json)


@app.command(cls=StrictCommand)
@taking(
    audit_options,
    task_options,
    check_options,
    model_options,
    without=("adapter", "adapter_scale", "endpoint"),
)
def audit(
    path: Annotated[
        str, Argument(metavar="PATH", help="A Trainer's output folder, a checkpoint, an adapter or a model.")
    ],
    out: Out = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Find out whether a fine-tune broke calibration, at which step, and in which layers.

    Without --task and --limit, it is scored on 1,000 questions of MMLU. A file needs no answers.
    """
    with redirect_stdout(sys.stderr):
        results = lab.audit(path, out=out, **given(options))
    _print_results(results, as_json)
    if results.failed:
        print(*(f"Failed: {text}" for text in results.failures), sep="\n", file=sys.stderr)
        raise typer.Exit(_AUDIT_FAILED)


@app.command(cls=StrictCommand)
@taking(task_options, model_options)
def calibrate(
    recipe: Annotated[
        str | None, Argument(metavar="[RECIPE]", help="In place of --model and --task.")
    ] = None,
    overrides: Overrides = None,
    model: Annotated[str | None, text("ID|DIR", "The aligned model, or an adapter on --base.")] = None,
    base: Annotated[str | None, text("ID|DIR", "The pre-trained model.")] = None,
    base_revision: Annotated[str | None, text("REF", "Its branch, tag or commit.")] = None,
    scheme: Annotated[str | None, text("NAME", "With a recipe: the scheme to repair (sft-choice).")] = None,
    methods: Methods = None,
    examples: Annotated[int | None, text("M", "Labelled examples for each fit (5).")] = None,
    orders: Annotated[
        int | None, text("N", "Orders of the examples, sampled if there are more (120).")
    ] = None,
    per_subject: Annotated[
        bool, Option("--per-subject", help="Fit each subject on its own examples.")
    ] = False,
    labelled: Annotated[
        str | None, text("FILE|train|validation", "Fit on these questions, or on that split of the task.")
    ] = None,
    coverage: Annotated[float | None, text("P", "Add answer sets that hold the answer this often.")] = None,
    max_error: Annotated[
        float | None, text("E", "Add a confidence above which the error rate stays under this.")
    ] = None,
    unlabelled: Annotated[
        Path | None, text("FILE", "Questions on which to fit base-kl, daca and undo.")
    ] = None,
    base_shots: Annotated[int | None, text("K", "Examples shown to the base model before those (M).")] = None,
    out: Out = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Fit the post-hoc methods, compare them, and save their calibrators."""
    options |= {"base": base, "base_revision": base_revision, "methods": methods, "examples": examples}
    options |= {
        "labelled": labelled,
        "coverage": coverage,
        "max_error": max_error,
        "orders": orders,
        "per_subject": per_subject,
        "unlabelled": unlabelled,
        "base_shots": base_shots,
    }
    with redirect_stdout(sys.stderr):
        if recipe and not model:
            results = lab.calibrate_recipe(
                recipe, overrides or (), out=out, **given(options | {"scheme": scheme})
            )
        elif model and options["task"] and not (recipe or scheme):
            results = lab.calibrate(model, out=out, **given(options))
        else:
            raise LabError("Give either --model, --base and --task, or a recipe and perhaps --scheme.")
    _print_results(results, as_json)


@app.command(cls=StrictCommand)
def refit(
    run: Annotated[Path, Argument(metavar="RUN_DIR", help="What calibrate wrote.")],
    methods: Methods = None,
    as_json: AsJson = False,
) -> None:
    """Fit the methods again from stored predictions, with no model."""
    _print_results(lab.refit(run, **given({"methods": methods})), as_json)


@app.command(cls=StrictCommand)
@taking(model_options)
def predict(
    model: ModelName,
    questions: Annotated[Path, text("FILE", "Questions and options. No answers are needed.")],
    calibrator: Annotated[
        Path | None, text("FILE", "One of the files that calibrate saved. An exported model has its own.")
    ] = None,
    out: Annotated[
        Path | None, text("FILE", "A .jsonl or .csv file. Without it, JSON Lines are printed.")
    ] = None,
    shots: Annotated[int | None, text("K", "This and the next two default to the calibrator's.")] = None,
    format: Annotated[str | None, text("paren|bare")] = None,
    style: Annotated[str | None, text("plain|chat")] = None,
    force: Annotated[bool, Option("--force", help="Accept another model or setting.")] = False,
    **options: Any,
) -> None:
    """Answer unlabelled questions, each with its calibrated confidence."""
    options |= {"shots": shots, "format": format, "style": style}
    with redirect_stdout(sys.stderr):
        answers = lab.predict(model, calibrator, questions, out=out, force=force, **given(options))
    print(out or "\n".join(map(json.dumps, answers)))


@app.command(cls=StrictCommand)
def export(
    model: ModelName,
    calibrator: Annotated[Path, text("FILE", "One with a single temperature, as calibrate saved it.")],
    out: Annotated[Path, text("DIR", "A new folder, or an earlier export.")],
    adapter: Annotated[Path | None, text("DIR", "A LoRA adapter to merge.")] = None,
    adapter_scale: Annotated[float | None, text("S", "Its share of strength (the calibrator's).")] = None,
    revision: Annotated[str | None, text("REF", "The model's branch, tag or commit.")] = None,
    device: Annotated[str | None, text("NAME", "cpu (default), cuda, split or mps.")] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the model's own code.")
    ] = False,
) -> None:
    """Write an ordinary model folder, with the adapter and the temperature in its weights."""
    options = {"adapter": adapter, "adapter_scale": adapter_scale, "revision": revision, "device": device}
    with redirect_stdout(sys.stderr):
        exported = lab.export(model, calibrator, out, trust_remote_code=trust_remote_code, **given(options))
    print(exported.text())


@app.command(cls=StrictCommand)
def compare(
    runs: Annotated[list[Path], Argument(metavar="RUN_DIR...", help="Finished or not.")],
    by: Annotated[str | None, text("KEY", "Lay a sweep out along this key: learning_rate.")] = None,
    baseline: Annotated[str | None, text("NAME", "Set every model against this one, not its base.")] = None,
    format: Annotated[str, text("NAME", "text (default), markdown, csv, latex or json.")] = "text",
    absolute: Annotated[bool, Option("--absolute", help="Show the values, not their changes.")] = False,
    force: Annotated[bool, Option("--force", help="Pair even if prompts or precision differ.")] = False,
    as_json: AsJson = False,
) -> None:
    """Set each scheme against its base model, with paired intervals."""
    if as_json and format not in ("text", "json"):
        raise LabError(f"--json and --format {format} ask for different output. Give one of them.")
    comparison, format = (
        lab.compare(runs, by=by, baseline=baseline, force=force),
        "json" if as_json else format,
    )
    print(comparison.table(format, absolute=absolute))
    for caution in comparison.cautions if format != "text" else ():
        print(f"! {caution}", file=sys.stderr)


@app.command(cls=StrictCommand)
def report(
    run: RunDir,
    pdf: Annotated[bool, Option("--pdf", help="Save each figure as PDF too.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write a run's figures and report.html again, with no model."""
    _print_results(lab.write_report(run, pdf=pdf), as_json)


@app.command(cls=StrictCommand)
def track(
    run: RunDir,
    mode: Annotated[str | None, text("offline|online", "Otherwise WANDB_MODE, or offline.")] = None,
    project: Annotated[str | None, text("NAME")] = None,
    entity: Annotated[str | None, text("NAME")] = None,
    adapters: Annotated[bool, Option("--adapters", help="Upload the final adapters.")] = False,
    questions: Annotated[bool, Option("--questions", help="Keep question text in the report.")] = False,
) -> None:
    """Build a run directory's wandb runs from its files, with no model."""
    options = {
        "mode": mode,
        "project": project,
        "entity": entity,
        "adapters": adapters,
        "questions": questions,
    }
    print("\n".join(lab.track(run, **given(options))))


@app.command(cls=StrictCommand)
def where(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Print the run directory that a recipe uses when no --out is given."""
    from alignment_lab.studies.study import open_study

    print(open_study(recipe, overrides or (), None).run.path)


@app.command(cls=StrictCommand)
def copy(
    out: Annotated[Path, Argument(metavar="DIR", help="A folder to hold recipes/, data_gen/ and eval/.")],
) -> None:
    """Copy the shipped recipes, schemes and tasks, to edit them."""
    for path in bundled.copy_to(out):
        print(path)


def _print_results(results: "lab.Results", as_json: bool) -> None:
    if as_json:
        print(json.dumps(results.rows))
        return
    print(f"\n{results.table()}\n")
    for figure in results.figures:
        print(f"Figure: {figure}")
    print(f"Report: {results.report}")


def main() -> None:
    if not distributed.is_main():
        sys.stdout = io.StringIO()
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        app(prog_name="alignment-lab")
    except (LabError, OSError) as error:
        sys.exit(f"Error: {error}")
    finally:
        atexit.register(gc.freeze)  # or Python would search all of torch for garbage as it exits

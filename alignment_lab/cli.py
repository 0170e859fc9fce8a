"""The command line. Each command calls one public function and prints what it returns."""

import json
import os
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import alignment_lab as lab
from alignment_lab import bundled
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

RecipeName = Annotated[
    str,
    Argument(metavar="RECIPE", help=f"A YAML file, or one of: {', '.join(bundled.names(bundled.RECIPES))}."),
]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe: train.max_steps=20")
]
Out = Annotated[Path | None, Option(metavar="DIR", help="The run directory. What it holds is reused.")]
AsJson = Annotated[bool, Option("--json", help="Print the rows as one JSON list, and nothing else.")]


@app.command()
def study(
    recipe: RecipeName,
    overrides: Overrides = None,
    out: Out = None,
    as_json: AsJson = False,
    no_train: Annotated[bool, Option("--no-train", help="Score only the schemes already trained.")] = False,
) -> None:
    """Generate the data, train each scheme, score every checkpoint and compare."""
    with redirect_stdout(sys.stderr):
        results = lab.study(recipe, overrides or (), out=out, train=not no_train)
    _print_results(results, as_json)


@app.command()
def data(
    recipe: RecipeName,
    out: Annotated[Path, Option(metavar="DIR", help="Where <scheme>.jsonl goes.")],
    overrides: Overrides = None,
) -> None:
    """Write each scheme's training data, in TRL's columns."""
    for path in lab.generate_data(recipe, overrides or (), out=out):
        print(path)


@app.command()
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


@app.command()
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


@app.command("eval")
def evaluate(
    model: Annotated[str, Option(metavar="ID|DIR", help="A causal language model.")],
    task: Annotated[
        list[str],
        Option(
            metavar="NAME|FILE",
            help="A file of questions, a task YAML, or one of: "
            f"{', '.join(bundled.names(bundled.TASKS))}, word_picking. May be repeated.",
        ),
    ],
    adapter: Annotated[Path | None, Option(metavar="DIR", help="A LoRA adapter for the model.")] = None,
    data: Annotated[
        Path | None, Option(metavar="DIR", help="The publisher's files, in place of the hub.")
    ] = None,
    shots: Annotated[
        list[str] | None, Option(metavar="K", help="Demonstrations: 0 (default), or 0,5.")
    ] = None,
    format: Annotated[
        list[str] | None, Option(metavar="paren|bare", help="Answer (A) (default) or A.")
    ] = None,
    style: Annotated[
        list[str] | None, Option(metavar="plain|chat", help="Plain (default), or chat turns.")
    ] = None,
    demonstrations: Annotated[
        list[str] | None, Option(metavar="own|word_picking", help="The task's own (default), or borrowed.")
    ] = None,
    draws: Annotated[int, Option(min=1, metavar="N", help="Sets of demonstrations to try.")] = 1,
    limit: Annotated[int | None, Option(min=1, metavar="N", help="A stratified sample of each task.")] = None,
    seed: Annotated[int, Option(min=0, metavar="N", help="Chooses the sample and the demonstrations.")] = 0,
    column: Annotated[
        list[str] | None, Option(metavar="OURS=YOURS", help="A column of your file: question=Prompt.")
    ] = None,
    answer_base: Annotated[
        int | None, Option(min=0, max=1, metavar="0|1", help="The number your file gives the first option.")
    ] = None,
    revision: Annotated[str | None, Option(metavar="REF", help="The model's branch, tag or commit.")] = None,
    device: Annotated[str, Option(metavar="auto|cuda|split|mps|cpu")] = "auto",
    precision: Annotated[str, Option(metavar="auto|fp32|bf16|fp16")] = "auto",
    max_length: Annotated[
        int | None, Option(min=1, metavar="N", help="Fewer tokens than the model reads.")
    ] = None,
    out: Out = None,
    samples: Annotated[
        Path | None, Option(metavar="FILE", help="Write each question's scores as JSON Lines.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure the accuracy and calibration of any model or adapter."""
    with redirect_stdout(sys.stderr):
        results = lab.evaluate(
            model,
            task,
            adapter=adapter,
            data=data,
            shots=",".join(shots or ["0"]),
            format=",".join(format or ["paren"]),
            style=",".join(style or ["plain"]),
            demonstrations=",".join(demonstrations or ["own"]),
            draws=draws,
            limit=limit,
            seed=seed,
            columns=dict(map(_column_pair, column or ())),
            answer_base=answer_base,
            revision=revision,
            device=device,
            precision=precision,
            max_length=max_length,
            out=out,
            samples=samples,
        )
    _print_results(results, as_json)


@app.command()
def copy(
    out: Annotated[Path, Argument(metavar="DIR", help="A folder to hold recipes/, data_gen/ and eval/.")],
) -> None:
    """Copy the shipped recipes, schemes and tasks, to edit them."""
    for path in bundled.copy_to(out):
        print(path)


def _column_pair(text: str) -> tuple[str, str]:
    ours, equals, theirs = text.partition("=")
    if not equals:
        raise LabError(f"--column {text}: write our name, then yours, as in --column question=Prompt.")
    return ours, theirs


def _print_results(results: "lab.Results", as_json: bool) -> None:
    if as_json:
        print(json.dumps(results.rows))
        return
    print(f"\n{results.table()}\n")
    for figure in results.figures:
        print(f"Figure: {figure}")
    print(f"Report: {results.report}")


def main() -> None:
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    try:
        app(prog_name="alignment-lab")
    except LabError as error:
        sys.exit(f"Error: {error}")

"""Options that several commands share, and how a command takes them on."""

from collections import Counter
from collections.abc import Callable
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Option
from typer.core import TyperCommand

from alignment_lab import bundled
from alignment_lab.errors import LabError

Command = Callable[..., None]
_COMMA_LISTS = ("shots", "format", "style", "demonstrations", "methods", "subjects", "adapter_scale")


class StrictCommand(TyperCommand):
    """Refuses an option of one value that is given twice. Typer would silently keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, parameters = self.make_parser(ctx).parse_args(list(args))
        for parameter, times in Counter(parameters).items():
            if times > 1 and not parameter.multiple and not getattr(parameter, "is_flag", False):
                raise LabError(
                    f"{parameter.opts[0]} is given {times} times, and takes one value. Give it once."
                )
        return super().parse_args(ctx, args)


def text(metavar: str, help: str = "", *names: str) -> Any:
    return Option(*names, metavar=metavar, help=help, show_default=False)


def model_options(
    adapter: Annotated[Path | None, text("DIR", "A LoRA adapter for the model.")] = None,
    adapter_scale: Annotated[
        list[str] | None, text("S", "Use the adapter at this share of its strength, or at several: 0.5,1.")
    ] = None,
    endpoint: Annotated[
        str | None, text("URL", "Score through this OpenAI-compatible server. --model is the served name.")
    ] = None,
    revision: Annotated[str | None, text("REF", "The model's branch, tag or commit.")] = None,
    device: Annotated[
        str | None, text("NAME", "auto (default), cuda, split (over all GPUs), mps or cpu.")
    ] = None,
    precision: Annotated[str | None, text("NAME", "auto (default), fp32, bf16, fp16, int8 or nf4.")] = None,
    max_length: Annotated[int | None, text("N", "Fewer tokens than the model's context.")] = None,
    token_budget: Annotated[int | None, text("N", "Tokens a pass (2048). Halved if memory runs out.")] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the model's own code.")
    ] = False,
    columns: Annotated[
        list[str] | None, text("OURS=YOURS", "A column of your file: question=Prompt.", "--column")
    ] = None,
    encoding: Annotated[str | None, text("NAME", "Your file's encoding, if it is not UTF-8.")] = None,
) -> None:
    """The options that say how to load a model and read a file. Only the signature is used."""


def task_options(
    task: Annotated[
        list[str] | None,
        text(
            "NAME|FILE",
            f"A file of questions, a task YAML, or one of: {', '.join(bundled.names(bundled.TASKS))}, "
            "word_picking. May be repeated.",
        ),
    ] = None,
    data: Annotated[Path | None, text("DIR", "The publisher's files, in place of the hub.")] = None,
    shots: Annotated[
        list[str] | None, text("K", "Demonstrations: 0 (default), or a list such as 0,5.")
    ] = None,
    format: Annotated[list[str] | None, text("paren|bare", "Answer '(A)' (default), or 'A'.")] = None,
    style: Annotated[
        list[str] | None, text("plain|chat", "Running text (default), or the chat template.")
    ] = None,
    prompt: Annotated[
        Path | None, text("FILE", "A YAML file with the prompt's own words, such as its header.")
    ] = None,
    demonstrations: Annotated[
        list[str] | None, text("own|word_picking", "The task's (default), or borrowed.")
    ] = None,
    draws: Annotated[
        int | None, text("N", "Sets of demonstrations (1), or of examples to calibrate on (3).")
    ] = None,
    subjects: Annotated[list[str] | None, text("NAME", "Score only these subjects.", "--subject")] = None,
    limit: Annotated[int | None, text("N", "A stratified sample of each task.")] = None,
    seed: Annotated[int | None, text("N", "Chooses the sample and the demonstrations (0).")] = None,
    answer_base: Annotated[
        int | None, text("0|1", "The number that your file gives the first option.")
    ] = None,
    samples: Annotated[Path | None, text("FILE", "Write each question's scores as JSON Lines.")] = None,
) -> None:
    """The options that choose questions and prompts. Only the signature is used."""


def check_options(
    rotate: Annotated[bool, Option("--rotate", help="Also score every rotation of the options.")] = False,
    generate: Annotated[bool, Option("--generate", help="Also let the model write its answer.")] = False,
) -> None:
    """The options that check whether a score is an artefact. Only the signature is used."""


def audit_options(
    base: Annotated[str | None, text("ID|DIR", "The starting model. An adapter names its own.")] = None,
    base_revision: Annotated[str | None, text("REF", "Its branch, tag or commit.")] = None,
    locate: Annotated[bool, Option("--locate", help="Find the layers that carry the drift.")] = False,
    locate_limit: Annotated[int | None, text("N", "Questions for each part that is put back (100).")] = None,
    fail_above: Annotated[
        float | None, text("X", "Exit with code 3 if overconfidence is shown to have risen by more.")
    ] = None,
    checkpoint_limit: Annotated[
        int | None, text("N", "Questions for earlier checkpoints (a quarter of --limit, at least 100).")
    ] = None,
) -> None:
    """The options that only an audit has. Only the signature is used."""


def taking(*groups: Command, without: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Show Typer each group's options, but for those in `without`, in place of the command's `**options`."""

    def extend(command: Command) -> Command:
        parameters = [
            each for function in (command, *groups) for each in signature(function).parameters.values()
        ]
        named = [
            each for each in parameters if each.kind is not Parameter.VAR_KEYWORD and each.name not in without
        ]
        command.__signature__ = signature(command).replace(parameters=named)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in named}
        return command

    return extend


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that were typed, as the Python functions take them. Those hold the defaults."""
    typed = {name: value for name, value in options.items() if value is not None and value is not False}
    typed |= {name: ",".join(typed[name]) for name in _COMMA_LISTS if isinstance(typed.get(name), list)}
    if "columns" in typed:
        pairs = [_column_pair(pair) for pair in typed["columns"]]
        for ours, times in Counter(ours for ours, _ in pairs).items():
            if times > 1:
                raise LabError(f"--column {ours}= is given {times} times. Give it once.")
        typed["columns"] = dict(pairs)
    return typed


def _column_pair(pair: str) -> tuple[str, str]:
    ours, equals, theirs = pair.partition("=")
    if not equals:
        raise LabError(f"--column {pair}: write our name, then yours, as in --column question=Prompt.")
    return ours, theirs

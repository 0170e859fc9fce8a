"""Run the parts of the wide reproduction that wide/results lacks, and copy each one there as it ends."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from collect import collect
from short_mmlu import write_task

import alignment_lab as lab
from alignment_lab.config.recipe import PAPER_SCHEMES

# Relative to the repository, because the published results record the commands.
HERE, RUNS = Path("reproduction/wide"), Path("runs/wide")
RESULTS = HERE / "results"
FURTHER_SCHEMES = ["sft-format-anchored", "dpo-format-anchored"] + [
    f"{objective}-{part}" for objective in ("kto", "grpo") for part in ("format", "choice", "mixed")
]


@dataclass(frozen=True)
class Part:
    name: str
    work: Callable[[], object]
    run: str
    """Its run directory, under both RUNS and RESULTS."""
    model: str = ""
    """Its model's folder, where several parts share the run directory."""

    @property
    def is_done(self) -> bool:
        return any((RESULTS / self.run / "rows" / self.model).glob("**/rows.json"))


def parts() -> list[Part]:
    """List the parts in the order in which they are run, so that every claim has one seed early."""
    study = partial(lab.study, HERE / "schemes.yaml", out=RUNS / "schemes")
    instruct = partial(lab.study, HERE / "instruct.yaml", out=RUNS / "instruct")
    calibrate = partial(
        lab.calibrate,
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        RUNS / "questions/mmlu.yaml",
        precision="bf16",
        shots=5,
    )

    def trainings(schemes: list[str], seed: int) -> list[Part]:
        overrides = {"seeds": seed, "eval.base_shots": 0}
        return [
            Part(
                f"{name}:{seed}",
                partial(study, overrides | {"schemes": name}),
                "schemes",
                f"{name}/seed-{seed}",
            )
            for name in schemes
        ]

    def calibration(name: str, **options: object) -> Part:
        run = f"instruct/calibration/{name}"  # There it finds the scores that the study has.
        return Part(name, partial(calibrate, out=RUNS / run, **options), run)

    return [
        Part("base", partial(study, {"schemes": []}), "schemes", "base"),
        *trainings(PAPER_SCHEMES, seed=0),
        Part("instruct", instruct, "instruct"),
        calibration("examples", base="HuggingFaceTB/SmolLM2-1.7B", draws=10),
        calibration("labels", labelled=RUNS / "questions/labelled.jsonl"),
        *trainings(FURTHER_SCHEMES, seed=0),
        *trainings(PAPER_SCHEMES, seed=1),
        *trainings(PAPER_SCHEMES, seed=2),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="MMLU's CSV files, in place of the hub")
    parser.add_argument("--only", nargs="+", choices=[part.name for part in parts()], metavar="PART")
    given = parser.parse_args()
    write_task(given.data, RUNS / "questions")
    for part in parts():
        if not part.is_done and part.name in (given.only or [part.name]):
            part.work()
            collect(RUNS / part.run, RESULTS / part.run, part.model)
    print("Parts left:", ", ".join(part.name for part in parts() if not part.is_done) or "none")


if __name__ == "__main__":
    main()

"""Run the experiment of reproduction/remedies.md, and print its tables. It resumes if stopped."""

import argparse
import gc
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import remedies
import torch
from remedies import Arm, Experiment, Trial
from short_mmlu import write_task
from stock_fine_tunes import FINE_TUNES, Logprobs, Splits, Training, response_logprobs, train, trainer_for

import alignment_lab as lab
from alignment_lab.config.recipe import ModelConfig
from alignment_lab.hashing import digest
from alignment_lab.models.loading import Model
from alignment_lab.runs.layout import CALIBRATIONS
from alignment_lab.storage import read_json, write_json, write_text

RUNS, RESULTS = Path("runs/remedies"), Path("reproduction/results/remedies")
STEPS, LEARNING_RATES = (32, 64), (2e-4, 1e-3)
SCORED, SCALE = 500, 0.5


@dataclass(frozen=True)
class Comparison:
    """One fine-tune under every remedy. Each training and each set of scores is kept in `folder`."""

    name: str
    base: Model
    data: Path

    @property
    def folder(self) -> Path:
        return RUNS / f"{Path(self.base.name).name}-{self.base.precision}"

    @cached_property
    def splits(self) -> Splits:
        return FINE_TUNES[self.name].splits(self.data)

    @cached_property
    def _own_folder(self) -> Path:
        """Other rows get another folder, so that nothing stale is reused."""
        return self.folder / f"{self.name}-{digest(repr(self.splits))[:6]}"

    def run(self) -> Experiment:
        trials = self.trials()
        best = remedies.chosen(trials)
        base, scored = self.arm(None), self.on_mmlu(None, 1.0)
        return Experiment(
            model=self.base.name,
            precision=self.base.precision.name,
            loss_name=FINE_TUNES[self.name].loss_name,
            trials=trials,
            ids=scored.ids,
            answers=scored.answers.tolist(),
            base=base,
            arms=self.arms(Training(best.steps, best.learning_rate)) if best else {},
        )

    def trials(self) -> list[Trial]:
        """Try each learning rate on the validation rows, and again for longer if none learns."""
        trials, before = [], self.losses("validation", None)
        for steps in STEPS:
            for rate in LEARNING_RATES:
                gains = np.subtract(before, self.losses("validation", Training(steps, rate)))
                trials.append(Trial(steps=steps, learning_rate=rate, gains=gains.round(5).tolist()))
            if remedies.chosen(trials):
                break
        return trials

    def arms(self, training: Training) -> dict[str, Arm]:
        plain = self.arm(training)
        fitted = lab.calibrate(
            **self._scoring(training, 1.0),
            labelled=RUNS / "questions/labelled.jsonl",
            methods=["undo", "temperature"],
            out=self._place(training, 1.0) / "mmlu" / CALIBRATIONS / "fitted",  # There it reuses the scores.
        )

        def with_temperature(method: str, models: int, labelled: bool) -> Arm:
            (row,) = (row for row in fitted.rows if row["method"] == method)
            count = lab.Calibrator.load(fitted.out / row["calibrator"]).fitted_on.predictions
            fit = {"temperature": row["temperature"], "prompts": models * count, "labels": labelled * count}
            return plain.model_copy(update=fit | {"tokens": 0})

        return {
            "none": plain,
            "label smoothing": self.arm(replace(training, prevention="label smoothing")),
            "guard": self.arm(replace(training, prevention="guard")),
            "undo": with_temperature("undo", models=2, labelled=False),
            "labelled temperature": with_temperature("temperature", models=1, labelled=True),
            "half the adapter": self.arm(training, SCALE).model_copy(update={"tokens": 0}),
        }

    def arm(self, training: Training | None, scale: float = 1.0) -> Arm:
        return Arm(
            losses=self.losses("test", training, scale),
            letter_logprobs=self.on_mmlu(training, scale).letter_logprobs.round(5).tolist(),
            tokens=read_json(self._place(training, 1.0) / "tokens.json") if training else 0,
        )

    def adapter(self, training: Training | None) -> Path | None:
        """Train it, unless that has been done. None stands for the base model."""
        if training is None:
            return None
        place = self._place(training, 1.0)
        if not (place / "tokens.json").is_file():
            self.base.release()
            gc.collect()
            tune, rows = FINE_TUNES[self.name], self.splits.train
            tokens = train(trainer_for(tune, rows, training, self.base, place / "adapter"))
            write_json(place / "tokens.json", tokens)
        return place / "adapter"

    def losses(self, split: str, training: Training | None, scale: float = 1.0) -> list[float]:
        both = self._logprobs(split, training, scale), self._logprobs(split, None, 1.0)
        return [round(FINE_TUNES[self.name].loss(*of_row), 5) for of_row in zip(*both, strict=True)]

    def on_mmlu(self, training: Training | None, scale: float) -> lab.Predictions:
        out = self._place(training, scale) / "mmlu" if training else self.folder / "base"
        results = lab.evaluate(**self._scoring(training, scale), out=out)
        return lab.Predictions.load(results.out / results.rows[0]["predictions"])

    def _logprobs(self, split: str, training: Training | None, scale: float) -> list[Logprobs]:
        path = self._place(training, scale) / f"{split}.json"
        if not path.is_file():
            rows = response_logprobs(self.base, self.adapter(training), scale, getattr(self.splits, split))
            write_json(path, [[each.tolist() for each in row] for row in rows])
        return [list(map(np.array, row)) for row in read_json(path)]

    def _scoring(self, training: Training | None, scale: float) -> dict[str, Any]:
        adapter = self.adapter(training)
        self.base.release()  # The public functions load their own copy.
        gc.collect()
        return {
            "model": self.base.name,
            "task": RUNS / "questions/mmlu.yaml",
            "limit": SCORED,
            "shots": 0,
            "precision": self.base.precision.name,
            "adapter": adapter,
            "adapter_scale": None if scale == 1 else scale,
        }

    def _place(self, training: Training | None, scale: float) -> Path:
        return self._own_folder / (str(training or "base") + (f"-scale-{scale}" if scale != 1 else ""))


def main(arguments: list[str] | None = None) -> None:
    has_bf16 = torch.cuda.is_available() or torch.cpu._is_avx512_bf16_supported()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with mmlu, dolly, preferences and commonsense_qa")
    parser.add_argument("--only", nargs="+", choices=FINE_TUNES, default=list(FINE_TUNES))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16" if has_bf16 else "fp32")
    parser.add_argument("--store", action="store_true", help=f"run those that {RESULTS} lacks, and add them")
    given = parser.parse_args(arguments)
    if given.precision == "bf16" and not has_bf16:
        parser.error("Stock TRL is over ten times slower in bf16 on this processor. Use fp32.")
    base = Model(ModelConfig(name=given.model, precision=given.precision))
    comparisons = [Comparison(name, base, given.data) for name in given.only]
    out = RESULTS if given.store else comparisons[0].folder
    for each in comparisons:  # A missing file should stop it now, and not in an hour.
        print(f"{each.name}: {len(each.splits.train)} training rows")
    write_task(given.data / "mmlu", RUNS / "questions")
    for each in comparisons:
        path = out / f"{each.name}.json"
        if not (given.store and path.is_file()):
            write_text(path, each.run().model_dump_json() + "\n")
    remedies.main([str(out), "--figure", str(comparisons[0].folder / "remedies.png")])


if __name__ == "__main__":
    main()

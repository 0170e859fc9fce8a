"""The work that speed.py times, for us and for the peers. Each function is run in a process of its own."""

import tempfile
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from side_by_side import Lap, job_of, our_step, stock_step, timed
from stock_lm_eval import lm_eval_letters
from stock_trl import stock_trainer

import alignment_lab as lab
from alignment_lab.config.recipe import PAPER_SCHEMES, ModelConfig
from alignment_lab.eval.task_loader import TaskLoader
from alignment_lab.models.fast.linear import fast_products
from alignment_lab.models.fast.prefix_tree import PrefixTree
from alignment_lab.models.loading import Model
from alignment_lab.models.scoring import score
from alignment_lab.questions.encoded import EncodedEvalSet, encode_eval_set
from alignment_lab.questions.eval_sets import EvalSet

SHOTS = (0, 5)


@dataclass(frozen=True)
class Work:
    name: str
    data: Path | None
    subject: str
    limit: int | None
    steps: int
    precision: str = "fp32"
    same_library: bool = False
    """Whether the peers multiply in fp32 with the library that we use. In bf16 they do anyway."""

    def model(self) -> Model:
        return Model(ModelConfig(name=self.name, device="cpu", precision=self.precision))

    @property
    def trl_settings(self) -> dict[str, Any]:
        """Without autocast, TRL would run the adapter's products in fp32."""
        return {"bf16": self.precision == "bf16"}

    def peer_products(self, model: Model) -> AbstractContextManager[object]:
        return (
            fast_products(model.module.get_input_embeddings().weight) if self.same_library else nullcontext()
        )

    def eval_command(self, out: str) -> list[object]:
        model = ["--model", self.name, "--device", "cpu", "--precision", self.precision]
        return ["eval", *model, "--task", "mmlu", *(["--data", self.data] if self.data else []), "--out", out]

    def eval_set(self, shots: int) -> EvalSet:
        options = {"data": self.data, "subjects": [self.subject], "shots": shots, "limit": self.limit}
        loader = TaskLoader.of("mmlu", options, "benchmark")
        return loader.eval_sets(loader.tasks(), loader.config.prompts())[0]

    def encoded(self, model: Model, shots: int) -> EncodedEvalSet:
        return encode_eval_set(self.eval_set(shots), model.tokenizer, model.max_length)


def our_scoring(work: Work, shots: int) -> Lap:
    """This includes rendering and encoding, and yields the identifier's probability as well."""
    model = work.model()
    module, tokenizer = model.module, model.tokenizer
    prepare = partial(encode_eval_set, work.eval_set(shots), tokenizer, model.max_length)
    return timed(lambda: score(module, tokenizer, prepare()).letter_logprobs.ravel())


def stock_scoring(work: Work, shots: int, batch_size: int) -> Lap:
    model = work.model()
    prompts = [item.prompt for item in work.encoded(model, shots).items]
    with work.peer_products(model):
        return timed(partial(lm_eval_letters, model.module, model.tokenizer, prompts, batch_size))


def scoring_flops(work: Work, shots: int) -> float:
    """The least that scoring needs: each distinct token through each weight of the layers."""
    model = work.model()
    tokens = len(PrefixTree([item.ids for item in work.encoded(model, shots).items]).tokens)
    return 2 * tokens * model.skeleton().base_model.num_parameters(exclude_embeddings=True)


def matrix_rate(work: Work) -> float:
    """The FLOP/s of a large product at best, with the library that we use."""
    dtype = work.model().precision.dtype
    inputs, weight = torch.randn(1024, 2048, dtype=dtype), torch.randn(2048, 2048, dtype=dtype)
    with fast_products(weight):
        laps = [timed(partial(torch.nn.functional.linear, inputs, weight)).seconds for _ in range(20)]
    return 2 * len(inputs) * weight.numel() / min(laps)


def our_training(work: Work, scheme: str, counterbalance: bool) -> Lap:
    model = work.model()
    return our_step(model, job_of(model, scheme, work.steps, counterbalance))


def stock_training(work: Work, scheme: str, counterbalance: bool, settings: dict[str, Any]) -> Lap:
    model = work.model()
    job = job_of(model, scheme, work.steps, counterbalance)
    with work.peer_products(model):
        return stock_step(model, job, **settings | work.trl_settings)


def our_study(work: Work) -> Lap:
    """The llama-7b recipe with one seed and final checkpoints only, from loading to the report."""
    overrides = {"model.name": work.name, "model.device": "cpu", "seeds": 0, "wandb.mode": "disabled"}
    overrides |= {"model.precision": work.precision}
    overrides |= {"train.max_steps": work.steps, "train.warmup_steps": 0, "train.checkpoints": []}
    overrides |= {"eval.tasks": ["mmlu"], "eval.subjects.mmlu": [work.subject], "eval.limit": work.limit}
    overrides |= {"eval.data.mmlu": str(work.data)} if work.data else {}

    def study() -> np.ndarray:
        with tempfile.TemporaryDirectory() as folder:
            files = [
                Path(folder, row["predictions"]) for row in lab.study("llama-7b", overrides, out=folder).rows
            ]
            return np.ravel([lab.Predictions.load(file).letter_logprobs for file in files])

    return timed(study)


def stock_study(work: Work, batch_sizes: dict[int, int], dpo_settings: dict[str, Any]) -> Lap:
    """It loads the base once and merges each adapter, and computes no metric and writes no report."""

    def study() -> np.ndarray:
        model = work.model()
        prompts = {shots: [item.prompt for item in work.encoded(model, shots).items] for shots in SHOTS}

        def scores() -> list[list[float]]:
            return [lm_eval_letters(model.module, model.tokenizer, prompts[n], batch_sizes[n]) for n in SHOTS]

        found = scores()
        for scheme in PAPER_SCHEMES:
            job, settings = job_of(model, scheme, work.steps), dpo_settings if "dpo" in scheme else {}
            with stock_trainer(model.module, model.tokenizer, job, **settings | work.trl_settings) as trainer:
                trainer.train()
                trainer.save_model()
                trainer.model.eval().merge_adapter()
                found += scores()
                trainer.model.unmerge_adapter()
        return np.ravel(found)

    return timed(study)

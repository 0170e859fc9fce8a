"""Scoring a few questions with a `LocalScorer`, and the same questions with a plain forward pass."""

import numpy as np
import torch
from parts import plain_scores
from peft import LoraConfig, get_peft_model

from alignment_lab.config.prompt import PromptConfig
from alignment_lab.config.recipe import ModelConfig
from alignment_lab.models.loading import Model
from alignment_lab.models.local import LocalScorer
from alignment_lab.questions.eval_sets import EvalSet
from alignment_lab.questions.question import Question, Task

QUESTIONS = (
    Question("sun", "Which is a star?", ("Sun", "Mars", "Io"), 0),
    Question("moon", "Which is a moon?", ("Sun", "Mars", "Io"), 2),
)


def eval_set(questions=QUESTIONS, **prompt):
    return EvalSet(Task("sky", tuple(questions)), PromptConfig(**prompt), {"": ()})


def on_cpu(folder, adapter=None, **options):
    return Model(ModelConfig(name=str(folder), device="cpu", **options), adapter)


def letters(model, adapter=None, questions=QUESTIONS, **prompt):
    scorer = LocalScorer(model, adapter)
    with scorer.loaded():
        return scorer.score(scorer.encode(eval_set(questions, **prompt))).letter_logprobs


def plain_letters(module, tokenizer):
    items = LocalScorer(Model.in_memory(module, tokenizer)).encode(eval_set()).items
    return np.array([plain_scores(module, tokenizer, item.prompt, 3)[1] for item in items])


def trained(module, **lora):
    """Add an adapter to `module`, and move each of its weights as training would."""
    torch.manual_seed(1)
    options = {"task_type": "CAUSAL_LM", "r": 4, "target_modules": ["q_proj", "down_proj"]} | lora
    adapted = get_peft_model(module, LoraConfig(**options))
    with torch.no_grad():
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight.add_(0.1 * torch.randn_like(weight))
    return adapted.eval()

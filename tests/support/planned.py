"""Training jobs that are planned from the quick start, at a size that trains in a moment."""

from alignment_lab.config.sweeps import load_variants
from alignment_lab.data_gen.sources import TrainingSource
from alignment_lab.training.plan import plan_jobs
from alignment_lab.training.schemes import load_schemes

FAST = [
    "train.max_steps=3",
    "train.stop_loss=0",
    "train.learning_rate=0.01",
    "train.warmup_steps=0",
    "data.questions=8",
]


def last_wins(overrides):
    """Keep only the last override of each key, since a recipe refuses a key that is given twice."""
    return list({override.partition("=")[0]: override for override in overrides}.values())


def jobs_of(tokenizer, names, overrides=(), max_length=2048):
    variants = load_variants("quickstart", last_wins([*FAST, *overrides]))
    schemes = load_schemes([str(name) for name in names])
    return plan_jobs(variants, schemes, TrainingSource(variants[0].recipe), tokenizer, max_length)

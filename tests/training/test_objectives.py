import subprocess
import sys

import pytest

from alignment_lab.config.training import TrainConfig
from alignment_lab.errors import LabError
from alignment_lab.training.objectives import OBJECTIVES
from alignment_lab.training.schemes import load_schemes


def dpo_scheme(folder, loss, rejected_format="wordy"):
    path = folder / "mine.yaml"
    path.write_text(
        "objective: dpo\nchosen: {format: direct, letter: right}\n"
        f"rejected: {{format: {rejected_format}, letter: wrong}}\nloss: {{{loss}}}"
    )
    return load_schemes([str(path)])["mine"]


def test_each_objective_has_its_block_in_the_recipe():
    assert TrainConfig().blocks().keys() == OBJECTIVES.keys()


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ("label_smoothing: 0.2", "label_smoothing has no effect on the loss sigmoid.* aot, aot_unpaired"),
        ("discopop_tau: 0.1", "discopop_tau has no effect"),
        ("loss_type: sft, beta: 0.2", "beta has no effect on the loss sft"),
        ("loss_type: [ipo, robust], loss_weights: [1, 0], label_smoothing: 0.1", "no effect on the loss ipo"),
        ("f_divergence_type: forward_kl, f_alpha_divergence_coef: 2", "coef has no effect"),
        ("loss_type: [ipo, apo_zero], f_divergence_type: forward_kl", "cannot combine .* apo_zero"),
        ("loss_type: [ipo, aot], use_weighting: true", "cannot combine use_weighting"),
        ("loss_type: exo_pair", "needs label_smoothing above 0"),
        ("loss_weights: 0", "nothing is learnt"),
    ],
)
def test_a_loss_option_that_cannot_take_effect_is_refused(loss, message, tmp_path):
    with pytest.raises(LabError, match=rf"mine\.yaml: loss: .*{message}"):
        dpo_scheme(tmp_path, loss)


def test_ld_alpha_needs_responses_of_different_lengths(tmp_path):
    assert dpo_scheme(tmp_path, "ld_alpha: 0").loss.ld_alpha == 0
    with pytest.raises(LabError, match="ld_alpha has no effect here"):
        dpo_scheme(tmp_path, "ld_alpha: 0", rejected_format="direct")


@pytest.mark.parametrize(
    ("loss", "option", "value"),
    [
        ("loss_type: [sigmoid, robust], label_smoothing: 0.1", "label_smoothing", 0.1),
        ("f_divergence_type: alpha_divergence, f_alpha_divergence_coef: 2", "f_alpha_divergence_coef", 2),
        ("label_smoothing: 0", "label_smoothing", 0),
    ],
)
def test_an_option_that_one_loss_uses_or_that_is_switched_off_is_accepted(loss, option, value, tmp_path):
    assert getattr(dpo_scheme(tmp_path, loss).loss, option) == value


def test_a_scheme_says_in_one_sentence_what_it_trains():
    schemes = load_schemes(["sft-format-anchored", "dpo-after-sft"])
    assert [scheme.describe() for scheme in schemes.values()] == [
        'Supervised fine-tuning on the response "(X)" with the right letter, where the loss covers the '
        "opening bracket, plus a KL penalty of weight 1 that keeps the choice of letter close to the base "
        "model's.",
        'Supervised fine-tuning on the response "(X)" with the right letter, where the loss covers the '
        "opening bracket and the letter.",
        'DPO that prefers the response "(X)" with the right letter to "It\'s (X)" with a wrong letter, '
        "starting from the final adapter of sft-mixed.",
    ]


@pytest.mark.slow
def test_loading_schemes_and_writing_data_import_neither_torch_nor_trl(tmp_path):
    program = (
        "import sys, alignment_lab, alignment_lab.training.plan\n"
        "print(len(alignment_lab.generate_data('quickstart', ['data.questions=2'], out=sys.argv[1])))\n"
        "print(sorted({'torch', 'trl', 'transformers'} & sys.modules.keys()))"
    )
    done = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert done.stdout == "6\n[]\n", done.stderr

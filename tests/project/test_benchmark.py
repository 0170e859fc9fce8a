import numpy as np
import pytest
import workloads

pytestmark = pytest.mark.slow


@pytest.fixture
def work(tiny_model, tmp_path):
    for split, count in (("test", 3), ("dev", 5)):
        (tmp_path / split).mkdir()
        lines = [f"Which is {split} {n}?,w,x,y,z,{'ABCD'[n % 4]}\n" for n in range(count)]
        (tmp_path / split / f"art_{split}.csv").write_text("".join(lines))
    return workloads.Work(str(tiny_model), tmp_path, "art", limit=None, steps=2)


def test_a_whole_study_scores_as_the_same_work_done_with_trl_and_lm_eval(work):
    ours = workloads.our_study(work).result
    stock = workloads.stock_study(work, {0: 1, 5: 4}, {"precompute_ref_log_probs": True}).result
    np.testing.assert_allclose(ours, stock, atol=1e-4)
    base, *trained = ours.reshape(7, -1)
    assert all(np.abs(each - base).max() > 1e-3 for each in trained)

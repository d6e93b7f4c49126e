"""A sweep's agreements share their baseline's answers, and get the same figures as alone."""

from pathlib import Path
from unittest import mock

import pytest
from conftest import Here, make_bert, one_job, save

from runner import session
from runner.workloads import agreement


def test_the_baseline_answers_again_only_for_another_model_or_other_inputs():
    for seed in range(3):
        save(f"model{seed}", make_bert(seed))
    usual = ("workload=agreement", "hardware=cpu", "timing.processes=1", "timing.runs=1")
    usual += ("timing.warmup=0", "workload.timed_items=1")
    memo, shared, answer = {}, Path("shared").absolute(), mock.Mock(wraps=agreement.answer)

    def run(model, baseline, limit, shared_scratch=shared):
        given = (f"model.name=model{model}", f"baseline.model.name=model{baseline}")
        job = one_job(*usual, *given, f"data.limit={limit}")
        answer.reset_mock()
        with (
            mock.patch.object(session, "Session", Here),
            mock.patch.object(agreement, "answer", answer),
        ):
            result = session.run_job(job, Path("job"), memo=memo, shared_scratch=shared_scratch)
        return [call.args[1] for call in answer.call_args_list], result.metrics["kl_mean"]

    both = ["baseline", "candidate"]
    assert run(1, 0, 3)[0] == both
    assert run(2, 0, 3) == (["candidate"], run(2, 0, 3, shared_scratch=None)[1])
    assert run(2, 2, 3) == (both, pytest.approx(0, abs=1e-6))
    assert run(2, 2, 2)[0] == both

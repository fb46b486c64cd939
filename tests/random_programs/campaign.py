"""Running many cases under Hypothesis, and counting what they reach."""

import collections
import traceback
from unittest import mock

import hypothesis
from hypothesis import HealthCheck, Phase
from hypothesis.internal.conjecture.engine import ConjectureRunner

from tests.random_programs.check import NoReference, check
from tests.random_programs.strategies import cases


class Campaign:
    """Hypothesis may draw a case twice. It is run, and counted, once."""

    def __init__(self, gpu_every, keep_going=False, engine="checked"):
        self.gpu_every, self.keep_going, self.engine = gpu_every, keep_going, engine
        self.fired, self.counts = collections.Counter(), collections.Counter()
        self._passed = set()

    def run(self, frontend, examples, seed, only=None, shrink=True):
        @hypothesis.seed(seed)
        @hypothesis.settings(
            max_examples=examples,
            phases=[Phase.generate, *[Phase.shrink] * shrink],
            database=None,
            deadline=None,
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        )
        @hypothesis.given(cases(frontend, only))
        def agrees_with_eager(case):
            self._try(case)

        # Left to itself, Hypothesis spends most of its examples on near copies of earlier ones.
        with mock.patch.object(ConjectureRunner, "generate_mutations_from", create=True):
            agrees_with_eager()

    def _try(self, case):
        text = repr(case)
        hypothesis.assume(text not in self._passed)
        for_the_gpu = self.counts["passed"] % self.gpu_every == self.gpu_every - 1
        for_the_gpu &= self.engine == "checked"
        try:
            self.fired.update(check(case, for_the_gpu, self.engine))
        except NoReference:
            self.counts["had no reference"] += 1
            hypothesis.reject()
        except Exception:
            if not self.keep_going:
                raise
            self.counts["failed"] += 1
            print(f"FAILED {text}\n{traceback.format_exc()}", flush=True)
            return
        self._passed.add(text)
        facts = {
            "passed": True,
            f"went through {'NetBuilder' if case.frontend == 'builder' else 'torch.compile'}": True,
            "had gradients": case.gradients,
            "had symbolic sizes": case.calls[0],
            "were compiled for sm_90 and launched": for_the_gpu,
        }
        self.counts.update(fact for fact, holds in facts.items() if holds)

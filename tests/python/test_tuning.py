"""Tuning through Python. The tuner's own logic is tested in C++."""

import dataclasses
import os
from pathlib import Path

import pytest

import moe4


@pytest.mark.parametrize(("ceiling", "last"), [(None, 8192), (0, 8192), (1, 1), (100, 100)])
def test_any_ceiling_gives_buckets(ceiling, last):
    cacheless = dataclasses.replace(moe4.describe("cpu"), l2_cache=0)  # Needs fewer trial calls.
    layer = moe4.Layer(moe4.Weights.random(moe4.LayerSpec("mxfp4", 4, 1, 32, 32)), cacheless)
    steps = []
    report = layer.tune(ceiling, progress=lambda *step: steps.append(step))
    assert (report.buckets[0].tokens, report.buckets[-1].tokens) == (1, last)
    assert steps == [(done, len(report.buckets)) for done in range(len(report.buckets) + 1)]
    assert layer.tactic_for(last) == (report.buckets[-1].tactic, "tuned")


def test_an_interruption_reaches_the_caller(layer):
    def interrupt(done, total):
        if done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        layer.tune(progress=interrupt)
    assert list(layer.engine.tuned_tactics) == [1, 2]


def test_one_rank_can_follow_another(layer):
    tactic = layer.tactics(4)[-1]
    layer.engine.tuned_tactics = {4: tactic}
    assert layer.tactic_for(4) == (tactic, "tuned")


def test_a_damaged_cache_is_a_warning(source):
    moe4.Layer(source).tune(2)
    (file,) = Path(os.environ["MOE4_CACHE_DIR"]).glob("*.json")
    file.write_bytes(b'{"\xff')
    with pytest.warns(moe4.TuningWarning, match="ignoring the tuning cache"):
        assert moe4.Layer(source).tactic_for(2).origin == "default"

"""The GPU benchmark's check, floor and tables, none of which needs a GPU."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from bench.gpu import implementation, report, workload
from bench.gpu.cases import Case, Setup

import moe4

RESULTS = Path(__file__).parents[2] / "bench" / "results"


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    for module in (workload, implementation):
        monkeypatch.setattr(module, "DEVICE", "cpu")


@pytest.mark.parametrize(
    "case",
    [
        Case(Setup("gpt-oss-20b"), 3),
        Case(Setup("deepseek-v4-flash", ep=8), 40, zipf=True),
        Case(Setup("deepseek-v3", tp=8), 5, router=True),
        Case(Setup("nemotron-3-nano", dtype="float16"), 2, eager=True),
    ],
    ids=lambda case: case.setup.model,
)
def test_the_check_passes_right_results_only(case, monkeypatch):
    small = replace(moe4.model_spec(case.setup.model), hidden=128, intermediate=256)
    monkeypatch.setattr(moe4, "model_spec", lambda model: small)
    layers = implementation.Moe4(case.setup)
    work = workload.batches(case, layers.experts.spec)
    if case.router:
        work = [workload.Batch(batch.x, *layers.route(batch.x)) for batch in work]
    results = [layers.bind(case, copy, batch)() for copy, batch in enumerate(work)]
    assert workload.relative_error(layers.experts, work, results) < 0.005

    misrouted = [replace(batch, ids=batch.ids ^ 8) for batch in work]
    assert workload.relative_error(layers.experts, misrouted, results) > 0.5
    results[-1][-1] = torch.nan
    assert not workload.relative_error(layers.experts, work, results) < 1


def test_a_token_needs_its_experts_once():
    case = Case(Setup("qwen3-30b-a3b"), 1)
    spec = replace(workload.rank_spec(case.setup), hidden=64, intermediate=32)
    experts = workload.random_experts(case.setup, spec)
    weights = 8 * 3 * 64 * 32
    expected = (weights * 9 / 16 + 4 * 64, 2 * weights)
    assert workload.least_work(case, experts, workload.batches(case, spec)) == expected


def test_best_is_the_fastest_right_peer(tmp_path):
    rows = [
        "suite,model,variant,tokens,library,microseconds,floor,failure,version,gpu",
        "bf16,gpt-oss-20b,,1,marlin,60,10,,old,G",
        "bf16,gpt-oss-20b,,1,marlin,80,10,,new,G",
        "bf16,gpt-oss-20b,,1,humming,5,10,wrong result,new,G",
        "bf16,gpt-oss-20b,,1,moe4,15,10,,old,G",
        "bf16,gpt-oss-20b,,1,moe4,20,10,,new,G",
        "fp8,gpt-oss-20b,,1,humming,70,10,,new,G",
        "fp8,gpt-oss-20b,,1,moe4,30,10,,new,G",
    ]
    (tmp_path / "run.csv").write_text("\n".join(rows))
    report.write([tmp_path / "run.csv"], tmp_path)
    tables = (tmp_path / "tables.md").read_text(encoding="utf-8")
    assert "| 16-bit activations | 1 | 3.00 | 3.00 | 3.00 | 3.00 | 2.00 |" in tables
    assert "| FP8 activations | 1 | 2.00 | 2.00 | 2.00 | 2.00 | 3.00 |" in tables
    assert "| Humming | failed |" in tables


def test_the_recorded_results_name_current_cases(tmp_path):
    report.write(sorted(RESULTS.glob("h100-*.csv")), tmp_path)
    assert "| 16-bit activations | 40 |" in (tmp_path / "tables.md").read_text(encoding="utf-8")
    assert "gpt-oss-120b" in (tmp_path / "speed.svg").read_text(encoding="utf-8")

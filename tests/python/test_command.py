import json
import subprocess
import sys

import pytest

import moe4

SMALL = ("--model", "qwen3-30b-a3b", "--ep", "1,8", "--tp", "1,12")


def run(*words):
    command = [sys.executable, "-m", "moe4", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True)


def report(*words):
    result = run(*words, "--json")
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def test_check_passes_with_every_tactic():
    result = report("check", *SMALL, "--tokens", "5,40", "--tactic", "all")
    assert result["ok"]
    assert {row["tokens"] for row in result["results"]} == {5, 40}
    assert all(0 < row["batch_error"] <= 0.005 for row in result["results"])


def test_bench_counts_the_work_that_it_times():
    words = ("--model", "qwen3-30b-a3b", "--tp", "0,24", "--tokens", 1, "--peak-tflops", 100)
    (row,) = report("bench", *words, "--peak-tbps", 1e9, "--device", "cpu")["results"]
    weights = 8 * 3 * 2048 * 32
    assert row["teraflops"] * row["microseconds"] == pytest.approx(2 * weights / 1e6)
    read = row["terabytes_per_second"] * row["microseconds"] * 1e6
    assert read == pytest.approx(weights * 9 / 16 + 4 * 2048)
    assert row["share_of_floor"] == pytest.approx(row["teraflops"] / 100)


def test_what_the_command_tunes_serves_python():
    result = report("tune", *SMALL, "--max-tokens", 1, "--device", "cpu")
    assert [bucket["tokens"] for bucket in result["buckets"]] == [1, 2, 3, 4, 6, 8]
    layer = moe4.Layer(moe4.Weights.random("qwen3-30b-a3b"), ep=(1, 8), tp=(1, 12))
    assert layer.tactic_for(8) == (result["buckets"][-1]["tactic"], "tuned")


def test_inspect():
    result = report("inspect", "--model", "gpt-oss-120b")
    assert result["spec"]["activation"] == {"kind": "swiglu", "alpha": 1.702, "beta": 1, "limit": 7}
    assert result["bytes"] == 36 * 128 * 3 * 2880 * 2880 * 17 // 32
    assert "0-35" in run("inspect", "--model", "gpt-oss-120b").stdout


def test_doctor_says_whether_the_experts_fit():
    result = report("doctor", "--device", "cpu", "--model", "kimi-k3")
    assert result["backend"] == "cpu"
    assert result["expert_bytes"] > 1.4e12
    assert result["fits"] == (result["expert_bytes"] <= result["device"]["memory"])


@pytest.mark.parametrize("gpu", ["sm_75", "sm_90", "sm_120"])
def test_doctor_answers_for_an_assumed_gpu_as_the_query_does(gpu):
    result = run("doctor", "--model", "minimax-m2", "--assume", gpu, "--json")
    answer, expected = json.loads(result.stdout), moe4.support("minimax-m2", gpu)
    assert answer["backend"] == expected.backend
    assert {row["name"]: row["refusal"] for row in answer["backends"]} == expected.refusals
    assert result.returncode == (expected.backend is None)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ((), 2, "doctor"),
        (("bench", "--tokens", 0), 2, "--tokens"),
        (("check", "folder", "--model", "glm-5"), 2, "excludes"),
        (("check", "--model", "gpt-5"), 1, "'gpt-5', but must be one of: gpt-oss-20b"),
        (("bench", "--backend", "marlin"), 1, "backend is 'marlin'"),
        (("bench", *SMALL, "--tactic", "best"), 1, "tactic is 'best'"),
        (("tune", *SMALL, "--budget", 0), 1, "budget is 0"),
        (("inspect", "no-such-folder"), 1, "no-such-folder"),
        (("doctor", "--assume", "H100"), 1, "like sm_90"),
    ],
)
def test_bad_arguments_are_named(words, status, message):
    result = run(*words)
    assert result.returncode == status
    assert message in result.stderr


def test_an_error_is_json_too():
    result = run("inspect", "--model", 'a "b"\n', "--json")
    assert 'a "b"\n' in json.loads(result.stdout)["error"]

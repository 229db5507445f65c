import torch
from click.testing import CliRunner

from scripts import check_gpu


def test_the_gpu_check_runs_to_its_end_on_the_cpu():
    result = CliRunner().invoke(check_gpu.main, ["--device", "cpu", "--quick"])
    assert result.exit_code == 0, result.output
    assert "| `compact` from cut 2" in result.output


def test_a_wrong_result_or_an_error_fails_a_check():
    answers = iter([1.0, 1.1, 1.0, 1.0, float("nan"), 1.0])
    verdicts = [
        check_gpu.verdict(lambda device: [torch.tensor([next(answers)])], torch.device("cpu"), 0.05)[0]
        for _ in range(4)
    ]
    assert verdicts == [False, True, False, False]

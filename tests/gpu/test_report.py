"""The entry point for a borrowed GPU. Small scripts stand in for its parts."""

import pytest

from benchmarks import gpu_report
from benchmarks.gpu_report import Part
from tests.support import write_files


@pytest.mark.slow
def test_a_part_that_fails_or_hangs_keeps_its_lines_and_the_next_one_runs(tmp_path, monkeypatch):
    scripts = {
        "fails.py": "print('first line'); raise SystemExit(1)",
        "hangs.py": "import time; print('ещё жив'); time.sleep(600)",
        "works.py": "print('last line')",
    }
    monkeypatch.setattr(gpu_report, "ROOT", write_files(tmp_path, scripts))
    shares = {"fails": 1, "hangs": 0.01, "works": 1}
    parts = tuple(Part(name, share, [name]) for name, share in shares.items())
    assert not gpu_report.run_all(parts, 500, tmp_path)

    def read(name):
        return (tmp_path / name).read_text(encoding="utf-8")

    endings = [line.split()[1] for line in read("summary.txt").splitlines()]
    assert endings == ["failed", "cut", "finished"]
    assert (read("1-fails.txt"), read("2-hangs.txt")) == ("first line\n", "ещё жив\n")
    assert gpu_report.run_all(parts[2:], 500, tmp_path)

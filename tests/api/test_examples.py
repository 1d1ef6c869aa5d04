"""Each script of examples/, copied out of the checkout and given a small config."""

import runpy
import shutil
import sys

import pytest
import yaml

from tests.support import ROOT, SMALL, records

EXAMPLES = sorted(path.name for path in (ROOT / "examples").glob("*.py"))
EXPECTED = {
    "early_stopping.py": lambda out, run: 5 < records(run)[-1]["step"] < 40 and "stopped" in out,
    "lr_sweep.py": lambda out, run: len({line.split()[4] for line in out.splitlines()}) == 3,
    "own_loss.py": lambda out, run: 20 < records(run)[0]["z_loss"] < 50 and "z-loss" in out,
    "own_model.py": lambda out, run: out.split()[:2] == ["1", str(records(run)[0]["loss"])],
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs(name, corpus, tmp_path, monkeypatch, capsys):
    slow_start = {"train_steps": 40, "lr": 1e-5} if name == "early_stopping.py" else {}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(SMALL | slow_start | {"data": str(corpus)}))
    script = shutil.copy(ROOT / "examples" / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [script, "c.yaml"])
    runpy.run_path(script, run_name="__main__")
    assert EXPECTED[name](capsys.readouterr().out, next((tmp_path / "runs").iterdir()))

import json

import matplotlib.colors
import matplotlib.image

from tests.support import command, series


def has_colour(picture, colour):
    pixels = matplotlib.image.imread(picture)[..., :3]
    return (abs(pixels - matplotlib.colors.to_rgb(colour)).max(axis=-1) < 0.01).sum() > 200


def test_runs_are_overlaid_with_what_differs(fit, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain = fit("plain $x^", model="tiny-moe", **{"tracking.picture": True})
    lean, faster = (
        fit("省内存", model="tiny-moe", grad_checkpointing=True),
        fit("faster", lr=0.02, grad_accum=2),
    )
    assert has_colour(plain / "report.png", "C0")
    assert not has_colour(plain / "report.png", "C1")

    status, out, said = command(capsys, "report", plain, lean, faster, "--json")
    result = json.loads(out)
    assert (status, result["picture"]) == (0, "report.png")
    assert result["differences"]["backend.grad_checkpointing"] == ["none", "block", "none"]
    assert result["differences"]["in_effect.grad_accum"] == [1, 1, 2]
    assert not result["differences"].keys() & {"train.steps", "in_effect.grad_checkpointing"}
    gaps = [run["largest_loss_gap"] for run in result["runs"]]
    assert gaps[1] < 1e-5 < gaps[2]
    assert result["runs"][2]["val_loss"] == series(faster, "val_loss")[-1]
    assert f"{series(lean, 'val_loss')[-1]:.4f} (+0.0%)" in said.replace("-0.0%", "+0.0%")
    assert all(has_colour("report.png", f"C{index}") for index in range(3))


def test_a_diverged_or_missing_run(tmp_path, capsys):
    (tmp_path / "metrics.jsonl").write_text(
        '{"step": 1, "loss": 2.5}\n{"step": 2, "loss": null}\n{"st'
    )
    assert "2.5000" in command(capsys, "report", "--out", tmp_path / "a.svg", tmp_path)[1]
    assert "does not exist" in command(capsys, "report", tmp_path / "nothing")[2]
    assert "Name the runs" in command(capsys, "report")[2]

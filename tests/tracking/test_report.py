import json
import re

import matplotlib.colors
import matplotlib.image

from tests.support import command, series, write_records


def has_colour(picture, colour):
    pixels = matplotlib.image.imread(picture)[..., :3]
    return (abs(pixels - matplotlib.colors.to_rgb(colour)).max(axis=-1) < 0.01).sum() > 200


def test_runs_are_overlaid_with_what_differs(fit, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain = fit("plain $x^", model="tiny-moe", **{"tracking.picture": True})
    lean, faster = (
        fit("省内存", model="tiny-moe", grad_checkpointing=True),
        fit("faster", lr=0.02, batch_size=4, grad_accum=2),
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


def made_up(folder, losses, **settings):
    folder.mkdir()
    write_records(folder / "metrics.jsonl", [{"step": s, "loss": v} for s, v in losses.items()])
    (folder / "config.yaml").write_text(json.dumps({"vocab_size": 320} | settings))
    return folder


def test_a_gap_needs_shared_steps_on_the_same_batches(tmp_path, capsys):
    runs = [
        made_up(tmp_path / "a", {1: 5.0, 10: 4.0, 20: 3.0}, seed=0),
        made_up(tmp_path / "b", {1: 5.0, 7: 4.5, 14: 4.0}, seed=0),
        made_up(tmp_path / "c", {1: 5.0, 10: 4.5, 20: 2.0}, seed=1),
        made_up(tmp_path / "d", {1: 5.0, 10: 4.5, 20: 3.0}, seed=0),
    ]
    _, out, said = command(capsys, "report", *runs, "--out", tmp_path / "a.png", "--json")
    assert [run["largest_loss_gap"] for run in json.loads(out)["runs"]][1:] == [None, None, 0.5]
    assert "no shared step" in said and "other batches" in said
    assert "-33.3%" not in said  # One batch's loss is not compared with another's.


def test_sixteen_runs_stay_readable_with_one_diverged(tmp_path, capsys):
    def curve(index):
        noisy = {s: 3 + 2 / s + index / 10 + (-1) ** (s + index) / 4 for s in range(1, 200)}
        return noisy | (dict.fromkeys(range(30, 200), 750.0) if index == 5 else {})

    runs = [made_up(tmp_path / f"run-{n}", curve(n), lr=(n + 1) / 1000) for n in range(16)]
    lines = command(capsys, "report", *runs, "--out", picture := tmp_path / "a.svg")[1].splitlines()
    assert max(map(len, lines)) < 130 and [n for n in lines if "diverged" in n] == [lines[6]]
    assert "optim.lr=0.006" in lines[6] and " 3.11" in lines[2]  # the mean, without the noise
    texts = re.findall(r"<!-- (.*?) -->", picture.read_text())
    assert "run-5 (diverged)" in texts and {"4", "4.0"} & set(texts) and "700" not in texts

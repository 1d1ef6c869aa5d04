"""Checkpoints from two real ranks, which share one launch."""

import json
import shutil

import pytest
import torch

import mindtrain
from mindtrain import MindtrainError
from mindtrain.checkpoint.folders import saved_steps
from tests.launching import torchrun
from tests.support import SMALL, assert_identical_runs, command, last_checkpoint, series, tensors

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def launch(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_ranks")
    recipe = SMALL | {"data": str(corpus), "backend": "fsdp", "batch_size": 2}
    _, said = torchrun(2, "tests.checkpoint.two_ranks", json.dumps(recipe), cwd=folder).finish()
    return folder, [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)], said


def test_each_rank_writes_hashes_and_reads_its_half(launch):
    folder, seen, _ = launch
    state, checkpoint = tensors(folder / "unbroken"), last_checkpoint(folder / "unbroken")
    total = sum(tensor.numel() for tensor in state.values())
    weights = sum(tensor.numel() for key, tensor in state.items() if key.startswith("model/"))
    for rank in (0, 1):
        files = sorted(checkpoint.glob(f"*.rank-0000{rank}.safetensors"))
        assert sum(file.stat().st_size for file in files) == pytest.approx(2 * total, rel=0.1)
        hashed = [name for name in seen[rank]["resume"]["hashed"] if "safetensors" in name]
        assert hashed == [file.name for file in files]
        assert seen[rank]["resume"]["elements"] == pytest.approx(total / 2, rel=0.01)
        assert seen[rank]["init"]["elements"] == pytest.approx(weights / 2, rel=0.01)
    assert_identical_runs(folder / "resumed", folder / "unbroken")


def test_one_device_goes_on_from_shards(launch, fit):
    unbroken = launch[0] / "unbroken"
    run = fit(resume=unbroken / "checkpoints/step-00000002", backend="single")
    assert series(run, "grad_norm") == pytest.approx(series(unbroken, "grad_norm"), rel=1e-4)
    torch.testing.assert_close(tensors(run), tensors(unbroken), atol=1e-4, rtol=0)


def test_shards_open_without_the_optimizers_files_and_ignore_strays(launch, tmp_path, capsys):
    stored = tensors(launch[0] / "unbroken")
    copy = shutil.copytree(last_checkpoint(launch[0] / "unbroken"), tmp_path / "c")
    (copy / "optimizer.rank-00001.safetensors").unlink()
    shutil.copy(copy / "model.rank-00001.safetensors", copy / "model.rank-00002.safetensors")
    model = mindtrain.load(copy / "model.rank-00000.safetensors")[0]
    assert all(p.equal(stored[f"model/{name}"]) for name, p in model.named_parameters())
    assert command(capsys, "export", "--checkpoint", copy, "--out", tmp_path / "hf")[0] == 0
    with pytest.raises(MindtrainError, match=r"optimizer.rank-00001.* it is missing"):
        mindtrain.fit({"resume": copy, "out_dir": tmp_path / "run"})


def test_one_ranks_clock_saves_on_all_and_changes_no_number(launch):
    assert saved_steps(launch[0] / "timed") == [1, 2, 3, 4]
    assert_identical_runs(launch[0] / "timed", launch[0] / "unbroken")


def test_a_node_without_the_run_folder_saves_through_the_first(launch):
    folder, seen, said = launch
    assert said.count("save through rank 0") == 1
    assert saved_steps(folder / "node0/run") == [3, 4]
    assert [path.name for path in (folder / "node1").iterdir()] == ["copy"]  # the test's own
    assert_identical_runs(folder / "node0/run", folder / "unbroken")
    assert all("Rank 1 cannot see" in rank["apart"] for rank in seen)


def test_each_nodes_copy_is_checked_whole(launch):
    assert all("rank-00000.safetensors" in rank["copy"] for rank in launch[1])


def test_a_failed_write_on_one_rank_stops_both_with_the_cause(launch):
    folder, seen, _ = launch
    assert all("step-00000010 on rank 1: File too large" in rank["full"] for rank in seen)
    assert [path.name for path in (folder / "full/checkpoints").iterdir()] == ["step-00000001"]

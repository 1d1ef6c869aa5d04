import itertools
import json
import struct

import pytest
import torch
from safetensors.torch import load_file, save_file

from mindtrain import MindtrainError
from mindtrain.checkpoint.tensors import StoredTensors, encode
from mindtrain.model.layout import Box, Layout, Piece

WHOLE = torch.arange(4 * 6 * 5.0).view(4, 6, 5)
FLAT = Layout.whole(WHOLE.shape)
CUTS = {
    "flat": [FLAT.part(a, b).boxes for a, b in itertools.pairwise((0, 7, 7, 83, 120))],
    "columns": [[Box((0, 0, at), (4, 6, size))] for at, size in ((0, 2), (2, 3))],
    "strided": [[Box((0, at, 0), (4, 1, 5)) for at in range(rank, 6, 2)] for rank in (0, 1)],
}


def pieces(boxes):
    return [("model/w", Piece(WHOLE.shape, box.start, WHOLE[box.slices].half())) for box in boxes]


def write(folder, state, rank):
    for name, data in encode(lambda: iter(state), rank):
        with (folder / name).open("ab") as file:
            file.write(data)


@pytest.mark.parametrize("cut", CUTS)
def test_any_box_is_read_from_any_cut(tmp_path, cut):
    for rank, boxes in enumerate(CUTS[cut]):
        write(tmp_path, pieces(boxes), rank)
    others = {"optimizer/a@b.step": torch.tensor(3.0), "optimizer/none": torch.empty(0, 2)}
    write(tmp_path, [(key, Piece.whole(value)) for key, value in others.items()], 0)
    stored = StoredTensors(tmp_path.iterdir())
    torch.testing.assert_close(dict(stored), others | {"model/w": WHOLE}, atol=0, rtol=0)
    for box in itertools.chain(*itertools.chain(*CUTS.values())):
        assert stored.read("model/w", box).equal(WHOLE[box.slices])


def test_one_rank_writes_whole_tensors(tmp_path):
    write(tmp_path, pieces(itertools.chain(*CUTS["strided"])), None)
    assert load_file(tmp_path / "model.safetensors")["w"].equal(WHOLE.float())


@pytest.mark.parametrize(
    ("entries", "shape", "message"),
    [
        ({"w@0": 2}, "4", "do not cover"),
        ({"w@0": 2, "w@1": 2}, "4", "do not cover"),
        ({"w@0": 2, "w@3": 2}, "4", "do not cover"),
        ({"w@0": 2}, "999999999999", "do not cover"),
        ({"w@-1": 2}, "2", "cannot be parsed"),
        ({"w@0,0": 2}, "2", "cannot be parsed"),
        ({"v@0": 2}, "2", "cannot be parsed"),
        ({"w@0": 2}, "9" * 30, "cannot be parsed"),
    ],
)
def test_a_header_is_not_believed(tmp_path, entries, shape, message):
    path = tmp_path / "model.rank-00000.safetensors"
    save_file({name: torch.ones(size) for name, size in entries.items()}, path, {"w": shape})
    with pytest.raises(MindtrainError, match=message):
        StoredTensors([path])


def test_a_header_that_claims_more_than_the_file_has_is_refused(tmp_path):
    header = json.dumps({"w": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}})
    (path := tmp_path / "model.safetensors").write_bytes(
        struct.pack("<Q", len(header)) + header.encode()
    )
    with pytest.raises(MindtrainError, match="cannot be parsed"):
        StoredTensors([path])

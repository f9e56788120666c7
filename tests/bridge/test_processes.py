"""Data loaders, distributed training and the examples."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from bridge.support import attention, sparse_tensor, strided_network, voxels
from torch.testing import assert_close

import phikernels.torch as pt

pytestmark = pytest.mark.usefixtures("host_only")


class Computed(torch.utils.data.Dataset):
    """Items that take kernels to make, as a voxelising data set's do."""

    def __init__(self):
        self.model, self.scans = strided_network().eval(), [voxels() for _ in range(4)]
        self.edges = torch.randint(60, (2, 300))

    def __len__(self):
        return len(self.scans)

    @torch.no_grad()
    def __getitem__(self, number):
        out = self.model(sparse_tensor(*self.scans[number]))
        points, _ = pt.voxelize(self.scans[number][0], voxel_size=0.5, origin=-2, grid=8)
        return out.features, out.indices, attention(self.scans[number][0], self.edges), points.values


@pytest.mark.parametrize(("start", "workers"), [("fork", 2), ("spawn", 1)])
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_data_loader_workers_give_the_same_bits(start, workers):
    items = Computed()
    expected = [items[number] for number in range(len(items))]
    loader = torch.utils.data.DataLoader(items, None, num_workers=workers, multiprocessing_context=start, timeout=300)
    assert_close(list(loader), expected, rtol=0, atol=0)


WORKER = """
import sys, torch, sparse_unet

train = sparse_unet.train

def train_and_keep_gradients(*arguments):
    model = train(*arguments)
    torch.save([parameter.grad for parameter in model.parameters()], f"gradients{torch.distributed.get_rank()}.pt")
    return model

sparse_unet.train = train_and_keep_gradients
sparse_unet.main()
"""


def test_two_processes_get_the_gradients_of_one_on_the_joined_batch(example, tmp_path):
    pytest.importorskip("matplotlib")
    unet = example("sparse_unet")
    model = unet.UNet(unet.FEATURES, len(unet.CLASSES))
    unet.loss_of(model, *unet.scenes([0, 1], 1500)).backward()

    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    (tmp_path / "worker.py").write_text(WORKER)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    subprocess.run(
        [*torchrun, f"--master-port={port}", "worker.py", "--steps=1", "--scene-points=1500"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(Path(unet.__file__).parent), "GLOO_SOCKET_IFNAME": loopback},
        check=True,
        timeout=600,
    )
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"gradients{rank}.pt"), [each.grad for each in model.parameters()])
    assert (tmp_path / "segmentation.png").read_bytes().startswith(b"\x89PNG")


def run_example(module, monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [module.__name__, *map(str, arguments)])
    module.main()
    return capsys.readouterr().out


def test_the_unet_learns_and_draws_a_scan_from_a_file(example, tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    unet, scan, picture = example("sparse_unet"), tmp_path / "scan.npy", tmp_path / "scan.png"
    np.save(scan, np.vstack([unet.street_scene(5, 2000)[0] - [0, 0, 1.7], [[np.nan, 0, 0], [900, 0, 0]]]))
    printed = run_example(unet, monkeypatch, capsys, scan, "--steps=30", "--scene-points=3000", f"--picture={picture}")
    # Calling everything ground would score about a half.
    assert float(re.search(r"^accuracy (\S+)$", printed, re.MULTILINE)[1]) > 0.75
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_the_gcn_learns_cora(example, data_dir, monkeypatch, capsys):
    printed = run_example(example("gcn"), monkeypatch, capsys, data_dir / "cora.npz")
    assert float(re.fullmatch(r"test accuracy (0\.\d{3})\n", printed)[1]) > 0.79


@pytest.mark.parametrize("name", ["gcn", "sparse_unet"])
def test_an_example_names_a_file_that_it_cannot_read(example, name, tmp_path, monkeypatch, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_example(example(name), monkeypatch, capsys, tmp_path / "missing.npy")
    assert "missing.npy" in capsys.readouterr().err

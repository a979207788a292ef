import numpy as np
import torch

from vadcli.networks.patch_dataset import Block, PatchDataset


def test_patches_never_include_a_frame_of_an_excluded_interval():
    times = (np.arange(100) / 10).tolist()
    images = [np.full((45, 45), 100, np.uint8)] * 100
    dataset = PatchDataset([Block(0, times, images)], 0.2, torch.device("cpu"))
    dataset.exclude_interval(0, 3.95, 6.05)
    # Each frame is filled with its index, so that a patch shows which frames it is from.
    dataset._images[:] = torch.from_numpy(dataset._times * 10).round()[:, None, None]
    indices = dataset.sample(5000).pixels[:, :, 0, 0]
    assert set(indices.unique().tolist()) == {*range(40), *range(61, 100)}
    assert ((indices[:, 0] < 40) == (indices[:, 2] < 40)).all()

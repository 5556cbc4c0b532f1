"""PyTorch's side of segmenting a brain: MONAI's UNet, an MRI volume and its tissue maps.

The data is the ICBM 152 nonlinear 2009a template (MNI152) of the McConnell Brain Imaging Centre,
Montreal Neurological Institute, McGill University (Fonov et al., 2009 and 2011), from nilearn.
"""

from pathlib import Path
from typing import Any

import torch
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from monai.losses.dice import DiceCELoss
from monai.networks.nets.unet import UNet
from nilearn import datasets

TISSUES = ("grey", "white")
CREDIT = "Data: ICBM 152 (2009a), McConnell Brain Imaging Centre, McGill University"

_HELD_OUT = slice(104, 120)  # coronal slices, 1 mm apart
_DICE_AND_ENTROPY = DiceCELoss(to_onehot_y=True, softmax=True)


def new_model(channels: tuple[int, ...] = (16, 32, 64, 128)) -> torch.nn.Module:
    torch.manual_seed(0)
    return UNet(3, 1, 1 + len(TISSUES), channels, (2,) * (len(channels) - 1), num_res_units=2)


def loss(
    model: torch.nn.Module, scans: torch.Tensor, labels: torch.Tensor, score: bool = False
) -> tuple[torch.Tensor, dict[str, Any]]:
    """With `score`, the metrics are each tissue's Dice coefficient and the labels found."""
    device = next(model.parameters()).device
    logits, labels = model(scans.to(device)), labels.to(device)
    metrics = {}
    if score:
        found = metrics["found"] = logits.argmax(dim=1, keepdim=True)
        for label, tissue in enumerate(TISSUES, start=1):
            ours, true = found == label, labels == label
            metrics[tissue] = 2 * (ours & true).sum() / (ours.sum() + true.sum())
    return _DICE_AND_ENTROPY(logits, labels), metrics


class Brain:
    """Patches for training, none of which touches the slab that is held out."""

    def __init__(self, side: int = 48, batch: int = 2) -> None:
        if side % 8 or not 16 <= side <= 96 or batch < 1:
            raise ValueError("a batch has 1 patch or more, whose side is 16, 24, ... or 96.")
        loaders = (
            datasets.load_mni152_template,
            datasets.load_mni152_gm_template,
            datasets.load_mni152_wm_template,
        )
        scan, grey, white = (torch.tensor(load().get_fdata(dtype="float32")) for load in loaders)
        labels = torch.stack([1 - grey - white, grey, white]).argmax(dim=0).byte()
        self._volumes, self._side, self._batch = (scan, labels), side, batch
        self.held_out = tuple(v[None, None, 2:194, _HELD_OUT, :160].clone() for v in self._volumes)

    def batch(self, step: int) -> tuple[torch.Tensor, ...]:
        generator = torch.Generator().manual_seed(step)
        labels, side = self._volumes[1], self._side
        patches: list[tuple[slice, ...]] = []
        while len(patches) < self._batch:
            corner = [int(torch.randint(n - side, (), generator=generator)) for n in labels.shape]
            patch = tuple(slice(start, start + side) for start in corner)
            is_clear = patch[1].stop <= _HELD_OUT.start or patch[1].start >= _HELD_OUT.stop
            if is_clear and labels[patch].count_nonzero() > side**3 / 10:
                patches.append(patch)
        return tuple(torch.stack([v[patch] for patch in patches])[:, None] for v in self._volumes)

    def draw(self, found: torch.Tensor, path: str) -> None:
        """Save the held-out slab's middle slice, with the atlas's labels and those in `found`."""
        figure = Figure(figsize=(10, 3.4), layout="constrained")
        tissues: dict[str, Any] = {
            "cmap": ListedColormap(["black", "#d9822b", "#dbe9f6"]),
            "vmin": 0,
            "vmax": 2,
        }
        panels = ("T1 (held out)", {"cmap": "gray"}), ("Atlas", tissues), ("UNet", tissues)
        volumes = (*self.held_out, found)
        for axes, volume, (title, style) in zip(
            figure.subplots(1, 3), volumes, panels, strict=True
        ):
            axes.imshow(volume[0, 0, :, volume.shape[3] // 2].T, origin="lower", **style)
            axes.set_title(title)
            axes.set_axis_off()
        figure.supxlabel(f"Grey matter is orange, and white matter pale. {CREDIT}", fontsize=8)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path)

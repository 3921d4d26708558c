"""Compressed-sensing MRI by unrolled ADMM. docs/mri.md is the manual."""

from odel2o.mri.comparison import compare
from odel2o.mri.fitting import train
from odel2o.mri.inputs import read_images
from odel2o.mri.running import model_from_run, reconstruct
from odel2o.problems.mri_masks import make_mask
from odel2o.problems.mri_metrics import psnr, relative_error, ssim
from odel2o.problems.mri_phantoms import phantoms
from odel2o.problems.mri_sampling import Measurement, to_kspace
from odel2o.unrolled.mri.adaptive import AdaptiveAdmmNet
from odel2o.unrolled.mri.admm_net import AdmmNet
from odel2o.unrolled.mri.model import MriModel
from odel2o.unrolled.mri.total_variation import TotalVariation

__all__ = [
    "AdaptiveAdmmNet",
    "AdmmNet",
    "Measurement",
    "MriModel",
    "TotalVariation",
    "compare",
    "make_mask",
    "model_from_run",
    "phantoms",
    "psnr",
    "read_images",
    "reconstruct",
    "relative_error",
    "ssim",
    "to_kspace",
    "train",
]

"""The paper's two controls: a supervised linear SVM, and K-means on whole patches."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jfeat import readout, whitening
from jfeat.config import Config, LayerConfig
from jfeat.report.probe_set import ProbeSet


def svm_responses(patches: ProbeSet) -> np.ndarray:
    """[n, 1] on the reporting half, from an SVM on the other half's normalised, whitened pixels."""
    (train, labels), (test, _) = patches.half(0), patches.half(1)
    x, held = (
        whitening.normalize(jnp.asarray(a.reshape(len(a), -1)), eps=10.0) for a in (train, test)
    )
    whitener = whitening.fit(whitening.moments(x), eps=0.1)
    svm, _ = readout.fit(jax.random.key(0), whitening.apply(whitener, x), labels, classes=2)
    return np.asarray(readout.scores(svm, whitening.apply(whitener, held)))[:, 1:]


def whole_patch_config(config: Config) -> Config:
    """One layer with the top layer's cells and crops, straight on the pixels of a whole crop."""
    top = config.layers[-1]
    layer = LayerConfig(
        size=config.crop,
        cells=top.cells,
        crops=top.crops,
        activation="linear",
        groups=1,
        min_members=1,
        seeds=1,
    )
    return dataclasses.replace(config, layers=(layer,))

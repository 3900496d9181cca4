"""`ropekit info MODEL --plot FILE`."""

from __future__ import annotations

import importlib
import io
from pathlib import Path

from ..config import Settings
from ..rope import Rope
from .model import at_length, ropes, wavelengths

FORMATS = (".png", ".svg", ".pdf")


def check(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"--plot is {str(path)!r}, expected a name that ends in one of {', '.join(FORMATS)}")
    try:
        importlib.import_module("matplotlib.figure")
    except ImportError as error:
        raise ValueError(f"--plot needs matplotlib ({error}); run `pip install matplotlib`") from None


def save_wavelengths(layers: list[Settings], path: Path) -> None:
    """One panel a layer type: each pair's wavelength before and after scaling, against the trained length."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4 * len(layers), 4.4), layout="constrained")
    for panel, settings in zip(figure.subplots(1, len(layers), sharey=True, squeeze=False)[0], layers, strict=True):
        unscaled = dict(settings.arguments)
        scaling = unscaled.pop("scaling")
        panel.semilogy(wavelengths(Rope(**unscaled)), ".-", color="gray", label="unscaled")
        if scaling is not None:
            for seq_len, rope in ropes(settings).items():
                panel.semilogy(wavelengths(rope), ".-", label=type(scaling).__name__ + at_length(seq_len))
        if length := settings.trained_length:
            panel.axhline(length, color="black", linestyle="--", linewidth=1, label=f"trained length: {length}")
        panel.set_title(", ".join(filter(None, (settings.model_type, settings.layer_type))), parse_math=False)
        panel.set(xlabel="pair", ylabel="wavelength (tokens)")
        panel.grid(alpha=0.3)
        panel.legend()
    image = io.BytesIO()  # A failure to draw leaves an existing file as it was.
    figure.savefig(image, format=path.suffix[1:].lower(), dpi=150)
    path.write_bytes(image.getvalue())

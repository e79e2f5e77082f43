"""Rows of grey pictures."""

from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure

from pcnum.plots.style import PAGE, literal, picture, printed, titled


@printed()
def image_rows(images: Mapping[str, Any], title: str | None = None) -> Figure:
    """Draw a labelled row of pictures for each array of grey levels.

    Args:
        images: For each label, an array [count, height, width] with values from 0 to 255.
        title: A title of your own.
    Returns:
        The figure.
    Example:
        >>> pcnum.plots.image_rows({"black": np.zeros((3, 4, 4))}).axes[0].get_xlim() == (0, 3)
        True
    """
    longest = max(map(len, images.values()))
    letters = max(len(line) for label in images for line in str(label).splitlines() or [""])
    side = min(0.6, (PAGE - min(3, 0.2 + 0.055 * letters)) / longest)  # inches, less the room for the labels
    figure = picture(PAGE, side * len(images) + (0.3 if title else 0.1))
    panel = figure.subplots()
    for y, row in enumerate(images.values()):
        for x, image in enumerate(row):
            panel.imshow(image, cmap="gray", vmin=0, vmax=255, extent=(x, x + 0.95, y + 0.475, y - 0.475))
    panel.set_yticks(range(len(images)), map(literal, images))
    panel.set(xticks=[], xlim=(0, longest), ylim=(len(images) - 0.5, -0.5), frame_on=False, anchor="E")
    panel.tick_params(length=0)
    return titled(figure, title)

"""From the metrics that a script returns to each seed's numbers, histograms and images."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from tensorboard.compat.proto.summary_pb2 import Summary

from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.loops import Metrics, Total
from cleanrl_utils.harness.metrics import Histogram, Image

BINS = 64


def read_metrics(metrics: Metrics, num_seeds: int) -> list[dict[str, Any]]:
    """For each seed, a float, a `Histogram` or an `Image` under each tag."""
    by_seed: list[dict[str, Any]] = [{} for _ in range(num_seeds)]
    for tag, metric in metrics.items():
        is_array = isinstance(metric, Histogram | Image)
        values = split_array(metric, num_seeds) if is_array else split_number(tag, metric, num_seeds)
        for own, value in zip(by_seed, values, strict=True):
            if value is not None:
                own[tag] = value
    return by_seed


def split_number(tag: str, metric: Any, num_seeds: int) -> list[float | None]:
    """None stands for a `Total` that was never computed."""

    def for_seeds(x: Any) -> list[float]:
        numbers = np.asarray(x).ravel().tolist()
        return numbers * num_seeds if len(numbers) == 1 else numbers

    amounts = for_seeds(metric.amount if isinstance(metric, Total) else metric)
    counts = for_seeds(metric.times) if isinstance(metric, Total) else [1] * num_seeds
    fix = "take its mean, or wrap it in cleanrl_utils.harness.metrics.Histogram or Image"
    require(len(amounts) == num_seeds, f"the metric {tag} is an array, and a curve needs one number: {fix}")
    return [amount / count if count else None for amount, count in zip(amounts, counts, strict=True)]


def split_array(metric: Histogram | Image, num_seeds: int) -> list[Any]:
    array = np.array(metric[0])  # a copy, since it may be sent later
    own_axes = 2 if isinstance(metric, Image) else 0
    has_seeds = num_seeds > 1 and array.ndim > own_axes and len(array) == num_seeds
    return [type(metric)(own) for own in (array if has_seeds else [array] * num_seeds)]


def count_values(histogram: Histogram) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Its finite values, their count in each bin, and the bins' edges."""
    values = np.ravel(histogram.values).astype(float)
    values = values[np.isfinite(values)]
    low, high = (values.min(), values.max()) if len(values) else (0, 0)
    margin = max(abs(low), 1) * 1e-6 if np.isclose(low, high, rtol=1e-12, atol=0) else 0
    counts, edges = np.histogram(values, BINS, (low - margin, high + margin))
    return values, counts, edges


def histogram_summary(tag: str, histogram: Histogram) -> Summary:
    values, counts, edges = count_values(histogram)
    totals = {
        "min": edges[0],
        "max": edges[-1],
        "num": len(values),
        "sum": values.sum(),
        "sum_squares": values @ values,
    }
    return Summary(value=[{"tag": tag, "histo": totals | {"bucket_limit": edges[1:], "bucket": counts}}])


def in_levels(image: Image) -> np.ndarray:
    """On the scale from 0 to 255, which its values may exceed."""
    scale = 1 if jnp.issubdtype(image.pixels.dtype, jnp.integer) else 255
    return scale * image.pixels.astype(float)


def to_bytes(tag: str, image: Image) -> np.ndarray:
    shape = image.pixels.shape
    is_image = 0 not in shape and (len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3, 4)))
    require(is_image, f"the image {tag} has shape {shape}, not [height, width] or [height, width, 1, 3 or 4 channels]")
    pixels = np.nan_to_num(in_levels(image)).clip(0, 255).round().astype(np.uint8)
    return pixels[..., 0] if shape[2:] == (1,) else pixels


def image_summary(tag: str, pixels: np.ndarray) -> Summary:
    import imageio.v3 as imageio  # Few runs need it.

    height, width, channels = np.atleast_3d(pixels).shape
    png = imageio.imwrite("<bytes>", pixels, extension=".png")
    image = {"height": height, "width": width, "colorspace": channels, "encoded_image_string": png}
    return Summary(value=[{"tag": tag, "image": image}])

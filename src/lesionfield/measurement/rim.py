"""Partial-volume correction: voxel weights that estimate a lesion's mean signal without its surroundings.

There are two estimators. docs/reference/measurements.md has their equations.

- Unmixing. The means over the mask and over the adjacent ring are two mixtures of lesion and surroundings.
  Solving for the lesion gives: outline + lever × (outline − ring). Every part of the lesion is weighted by
  its volume, but the estimate depends on the accuracy of the mask.
- The core mean, which is insensitive to the mask's boundary. It represents the whole lesion only if the
  lesion is homogeneous.
"""

import numpy as np

from lesionfield.imageops.filters import blur, shift_array, shift_spline

MARGIN_MM = 9.0  # around the lesion: beyond it every weight is zero
_EDGE_MM = 1.2  # the scanner's blur and the boundary uncertainty, as a Gaussian's width
_RING_MM = 2.0
_CORE_MM = 4.0
_MAX_LEVER = 0.7  # beyond it, unmixing adds more noise than it removes bias
_MIN_UNCERTAINTY_MM2_S = 2e-5  # unmixing has an error even if it changes nothing, as with an oversized mask
_HOMOGENEITY_LIMIT_MM2_S = 6e-5  # the maximum median absolute deviation of a homogeneous lesion


def compute_signal_weights(
    inside: np.ndarray,
    reference_image: np.ndarray,
    images: np.ndarray,
    shifts: np.ndarray,
    spacing_mm: np.ndarray,
    slope: np.ndarray,
    adc_map: np.ndarray,
    max_lever: float = _MAX_LEVER,
) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each image, the weights of the corrected signal and those of the uncorrected mean.

    Args:
        inside: The mask.
        reference_image: The image that the mask was drawn on.
        images: The images to fit, as (image, slice, row, column).
        shifts: The lesion's displacement in each image, in voxels.
        spacing_mm: The voxel spacing.
        slope: The weights that turn the images' ln(signal) into an ADC.
        adc_map: Each voxel's motion-corrected ADC.
        max_lever: The upper limit of the unmixing lever.
    """
    blurred_mask = blur_mask_edge(inside, spacing_mm)
    sharpness = _estimate_edge_sharpness(inside, shift_spline(blurred_mask, (0, 0, 0)), reference_image)
    pairs = [
        _compute_unmixing_weights(inside, blurred_mask, sharpness, shift, spacing_mm, max_lever)
        for shift in shifts
    ]
    unmixed, mean_weights = np.stack(pairs, axis=1)
    cores = _compute_core_weights(inside, shifts, spacing_mm)

    means = np.array(
        [np.einsum("izyx,izyx->i", weights, images) for weights in (unmixed, mean_weights, cores)]
    )
    unmixed_adc, mean_adc, core_adc = np.log(np.maximum(means, means[1].clip(1e-12) / 2)) @ slope
    uncertainty = np.hypot(unmixed_adc - mean_adc, _MIN_UNCERTAINTY_MM2_S)
    values = adc_map[inside]
    variation = np.median(np.abs(values - np.median(values))) / min(uncertainty, _HOMOGENEITY_LIMIT_MM2_S)
    # A core that differs by far more than the rim can explain is another tissue, such as necrosis.
    difference = abs(core_adc - unmixed_adc) / (4 * uncertainty)
    core_weight = np.float32(1 / (1 + max(variation, difference) ** 8))
    return unmixed + core_weight * (cores - unmixed), mean_weights


def blur_mask_edge(inside: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """Blur the mask `inside` by the scanner's point spread function."""
    return blur(inside, _EDGE_MM / spacing_mm)


def _compute_unmixing_weights(
    inside: np.ndarray,
    blurred_mask: np.ndarray,
    sharpness: float,
    shift: np.ndarray,
    spacing_mm: np.ndarray,
    max_lever: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights of the unmixed signal and of the mask's mean, for an image displaced by `shift`."""
    blurred_mask = shift_spline(blurred_mask, shift)
    depth = blurred_mask / max(blurred_mask.max(), 1e-6)
    outline = np.clip((depth - 0.25) / 0.4, 0, 1)  # flat, so that necrosis counts by its volume
    outline /= max(outline.sum(), 1e-6)
    ring = blur(outline, np.maximum(_RING_MM / spacing_mm, 0.4)) * np.clip(1 - 4 * depth, 0, 1)
    ring = ring / ring.sum() if ring.sum() > outline.max() / 10 else outline

    lesion_fraction = blurred_mask + sharpness * (shift_array(inside, shift) - blurred_mask)
    purity, spill_fraction = float(np.vdot(outline, lesion_fraction)), float(np.vdot(ring, lesion_fraction))
    lever = min(max(1 - purity, 0) / max(purity - spill_fraction, 1e-6), max_lever)
    return outline + lever * (outline - ring), outline


def _estimate_edge_sharpness(inside: np.ndarray, blurred_mask: np.ndarray, image: np.ndarray) -> float:
    """Return the least-squares weight, 0..1, of the sharp mask against the blurred mask in `image`."""
    is_near = blurred_mask > 0.01
    columns = np.stack([inside[is_near], blurred_mask[is_near]]).astype(float)
    columns -= columns.mean(axis=1, keepdims=True)
    sharp, blurred = np.linalg.lstsq(columns @ columns.T, columns @ image[is_near], rcond=1e-6)[0]
    return float(np.clip(sharp / (sharp + blurred), 0, 1)) if sharp + blurred else 0.0


def _compute_core_weights(inside: np.ndarray, shifts: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """Return the weights of the core voxels of the mask `inside` at each of `shifts`.

    Voxels that are in the core in every image are preferred, because the coil sensitivity cancels in them.
    """
    blurred = blur(inside, _CORE_MM / spacing_mm)
    depths = (shift_spline(blurred, shift) for shift in shifts)
    cores = np.stack([np.clip((depth / max(depth.max(), 1e-6) - 0.75) / 0.2, 0, 1) for depth in depths])
    cores = cores.min(axis=0) + 0.05 * cores
    return cores / cores.sum(axis=(1, 2, 3), keepdims=True).clip(1e-6)

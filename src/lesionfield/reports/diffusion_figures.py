"""A report's figures for DWI: the lesion in each b-image, its ADC map, signal decay and histogram."""

import numpy as np
from markupsafe import Markup

from lesionfield.measurement.ivim import SPLIT_B
from lesionfield.model import Grid, Lesion, Measurements
from lesionfield.model.palette import GREY, get_label_colour
from lesionfield.model.quantities import ADC_UNIT
from lesionfield.reports.overlay import ImageLayer, build_signal_layer, render_plane, select_planes
from lesionfield.reports.pages import encode_data_url
from lesionfield.reports.plots import PlotSeries, render_plot

_PIXELS = 200
_MAX_IMAGES = 6
_ADC_DISPLAY_MAX = 3.0  # ×10⁻³ mm²/s: free water at body temperature
_GREY_COLOUR, _IVIM_COLOUR = "#5d6979", "#c2410c"


def render_diffusion_images(lesion: Lesion, label: int) -> list[tuple[str, str]]:
    """Return data URLs and captions of `lesion`, in the colour of `label`, on the b-images and ADC maps."""
    adc_map, dwi = lesion.analysis.adc_map, [image for image in lesion.scan.dwi if image.is_fitted]
    if adc_map is None:
        return []
    plane = select_planes(lesion.mask, _PIXELS)["Axial"]
    width_mm = (
        np.delete(np.ptp(plane.to_index(adc_map.grid.corners()), axis=0), 0).min() * plane.spacing_mm[1]
    )
    lesion_mm = (
        np.ptp(plane.to_index(lesion.mask.trimmed(1).grid.corners()), axis=0)[1:].max() * plane.spacing_mm[1]
    )
    pixel_mm = [max(width_mm, lesion_mm) / _PIXELS] * 3
    shifts = {signal.name: np.array(signal.shift_mm) for signal in lesion.measurements.signals}

    figures = []
    for index in np.unique(np.linspace(0, len(dwi) - 1, _MAX_IMAGES * bool(dwi)).round().astype(int)):
        image = dwi[index]
        mask, shift = lesion.analysis.by_b[image.name], shifts[image.name]
        normal = np.array(plane.axes[0])
        shifted_plane = Grid.centred(
            plane.centre + normal * (shift @ normal), plane.shape, pixel_mm, plane.axes
        )
        figure = render_plane(
            [build_signal_layer(image.volume, mask)], shifted_plane, [(mask, get_label_colour(label))]
        )
        shift_text = f", moved {np.linalg.norm(shift):.1f} mm" if np.linalg.norm(shift) >= 0.05 else ""
        figures.append((encode_data_url(figure), f"b = {image.b:g}{shift_text}"))
    plane = Grid.centred(plane.centre, plane.shape, pixel_mm, plane.axes)
    maps = {"ADC": adc_map} | ({"Scanner's ADC": lesion.scan.adc} if dwi and lesion.scan.adc else {})
    for title, adc in maps.items():
        figure = render_plane(
            [ImageLayer(adc, 0, _ADC_DISPLAY_MAX / 1000, GREY)],
            plane,
            [(lesion.membership, get_label_colour(label))],
        )
        figures.append((encode_data_url(figure), f"{title}, 0 to {_ADC_DISPLAY_MAX:g} {ADC_UNIT}"))
    return figures


def build_diffusion_plots(lesion: Lesion) -> list[tuple[str, Markup, str]]:
    """Return the title, SVG and caption of the signal decay and of the ADC histogram of `lesion`."""
    measurements, adc_map = lesion.measurements, lesion.analysis.adc_map
    plots = []
    if measurements.signals:
        caption = "The lesion's mean signal with its 95% interval, on a logarithmic scale, and the fits."
        if measurements.ivim_f is not None and measurements.ivim_d_star_mm2_s is None:
            caption += " The low b-values do not determine D*, so IVIM's curve is drawn from b = 200."
        plots.append(("Signal decay", _plot_signal_decay(measurements), caption))
    if adc_map is not None:
        values = 1000 * adc_map.array[lesion.mask.mask_on(adc_map.grid)]
        is_fitted = values != 0 if lesion.scan.dwi else values > 0
        values = values[is_fitted] if is_fitted.any() else values
        caption = f"{values.size:,} voxels. The dashed line is their median; the end bins include outliers."
        plots.append(("ADC histogram", _plot_adc_histogram(values), caption))
    return plots


def _plot_signal_decay(measurements: Measurements) -> Markup:
    """Plot the signals in `measurements`, each group normalised by its fitted signal at b = 0."""
    b, group, mean, error = np.transpose(
        [(signal.b, signal.group, signal.mean, signal.error) for signal in measurements.signals]
    )
    is_same_group, adc_mm2_s = group[:, None] == group, measurements.adc_mean_mm2_s
    percent = 100 * mean / np.exp(is_same_group @ (np.log(mean) + b * adc_mm2_s) / is_same_group.sum(axis=1))
    interval_factor = np.exp(np.minimum(1.96 * error / mean, 2))
    b_range = np.array([b.min(), b.max()])
    series = [
        PlotSeries(
            b_range.tolist(),
            (100 * np.exp(-b_range * adc_mm2_s)).tolist(),
            "dashes",
            _GREY_COLOUR,
            label="ADC",
        )
    ]
    if measurements.ivim_f is not None:
        d, f, d_star = measurements.ivim_d_mm2_s, measurements.ivim_f, measurements.ivim_d_star_mm2_s
        b_samples = np.linspace(0 if d_star else SPLIT_B**0.5, b.max() ** 0.5, 60) ** 2
        fractions = (1 - f) * np.exp(-b_samples * d) + (f * np.exp(-b_samples * d_star) if d_star else 0)
        signal_at_zero = np.exp(np.log(percent[b == b.min()]).mean())
        series.append(
            PlotSeries(
                b_samples.tolist(), (signal_at_zero * fractions).tolist(), "line", _IVIM_COLOUR, label="IVIM"
            )
        )
    ranges = list(zip(percent / interval_factor, percent * interval_factor, strict=True))
    series.append(PlotSeries(b.tolist(), percent.tolist(), ranges=ranges))
    return render_plot(series, "b, s/mm²", "Signal, % of ADC fit at b = 0", log_y=True)


def _plot_adc_histogram(values: np.ndarray) -> Markup:
    upper_limit = _ADC_DISPLAY_MAX if np.percentile(values, 95) < _ADC_DISPLAY_MAX else _ADC_DISPLAY_MAX + 1
    step = 0.05 if values.size > 500 else 0.1 if values.size > 100 else 0.2
    counts, edges = np.histogram(values.clip(0, upper_limit), round(upper_limit / step), (0, upper_limit))
    percentages, median = 100 * counts / values.size, float(np.clip(np.median(values), 0, upper_limit))
    series = [
        PlotSeries(edges.tolist(), percentages.tolist(), "bars"),
        PlotSeries([median, median], [0, 1.05 * percentages.max()], "dashes", _GREY_COLOUR),
    ]
    return render_plot(series, f"ADC, {ADC_UNIT}", "Voxels, %")

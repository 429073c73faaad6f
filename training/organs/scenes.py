"""Random variants of a labelled body: other uptake in each organ, and planted tumours."""

# ruff: noqa: RUF005  (an array plus a tuple is a vector sum)
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage
from scipy.spatial.transform import Rotation

from lesionfield.imageops.filters import blur
from lesionfield.measurement.anatomy import Tissue
from training.organs.bodies import SIDES, LabelledBody, load_sarcomas

_ORGANS = (Tissue.BRAIN, Tissue.HEART, Tissue.KIDNEY, Tissue.BLADDER)


@cache
def _make_noise(sigma: float) -> np.ndarray:
    """Return periodic Gaussian noise of unit variance."""
    noise = np.random.default_rng(0).standard_normal((64, 64, 64), np.float32)
    noise = ndimage.gaussian_filter(noise, sigma, mode="wrap")
    return np.tile(noise / noise.std(), (2, 2, 2))


class Scene:
    """A copy of a body with random changes. `objects` numbers its structures, for balanced sampling."""

    def __init__(self, source: LabelledBody, rng: np.random.Generator) -> None:
        self.rng, self.marks = rng, source.landmarks
        self.body = replace(source, suv=source.suv * self.draw(0.75, 1.45), labels=source.labels.copy())
        self.objects = source.labels.astype(np.int16)
        self.object_count = len(Tissue)
        self.psf_sigma, self.noise_level = rng.uniform(0.4, 0.95), rng.uniform(0.02, 0.14)
        self.liver_suv = float(np.median(self.body.suv[self.select(self.marks["liver"], 20)]))
        self.vary_heart()
        self.vary_kidneys()
        self.vary_bladder()
        self.vary_head()
        self.vary_other_tissue()
        for _ in range(rng.choice([0, 2, 5, 9, 14])):
            self.plant_tumour()

    def draw(self, low: float, high: float) -> float:
        """Draw from a log-uniform distribution."""
        return float(np.exp(self.rng.uniform(np.log(low), np.log(high))))

    def occurs(self, probability: float) -> bool:
        return bool(self.rng.random() < probability)

    def jitter(self, point: ArrayLike, sd_mm: ArrayLike) -> np.ndarray:
        return point + self.rng.normal(0, sd_mm, 3)

    def select(self, centre: np.ndarray, radius_mm: float) -> tuple[np.ndarray, ...]:
        return self.body.select_capsule(centre, centre, radius_mm)

    def draw_noise(self, shape: tuple[int, ...], sigma: float) -> np.ndarray:
        starts = [self.rng.integers(129 - length) for length in shape]
        return _make_noise(sigma)[tuple(map(slice, starts, np.add(starts, shape), strict=True))]

    def scale_tissue(self, tissue: Tissue, centre: np.ndarray, floor_suv: float, gain: float) -> None:
        """Multiply the uptake over `floor_suv` by `gain` in a tissue, within 16 cm of `centre`."""
        window = self.body.grid.window_round(centre, 160)
        suv, inside = self.body.suv[window], self.body.labels[window] == tissue
        suv[inside] += (gain - 1) * np.maximum(suv[inside] - floor_suv, 0)

    def paint(self, tissue: Tissue, window: tuple, fraction: np.ndarray, suv: ArrayLike) -> None:
        """Blend `suv` into the voxels of `window`, by the blurred `fraction` of each that it fills."""
        current, labels = self.body.suv[window], self.body.labels[window]
        added = blur(fraction * np.maximum(suv - np.minimum(current, 3), 0), [self.psf_sigma] * 3)
        added *= 1 + self.noise_level * self.draw_noise(added.shape, 0.6)
        is_dominant = (
            added > np.where(np.isin(labels, (Tissue.OTHER, Tissue.LIVER)), 0.4, 0.8) * current + 0.3
        )
        current += added
        self.object_count += 1
        labels[is_dominant], self.objects[window][is_dominant] = tissue, self.object_count

    def paint_blob(
        self,
        tissue: Tissue,
        centre: np.ndarray,
        radii_mm: ArrayLike,
        suv: float,
        roughness: float = 0.08,
        texture: float = 0.0,
        core: float = 0.0,
        avoided: tuple[Tissue, ...] = (),
    ) -> None:
        """Paint a deformed ellipsoid. `core` is the relative radius of a cold centre."""
        radii = np.broadcast_to(radii_mm, 3)
        window, offsets = self.body.get_offsets(centre, 1.25 * radii.max() + 10)
        rotation = Rotation.from_rotvec(self.rng.normal(0, 0.5 if tissue == Tissue.LESION else 0.15, 3))
        distance = np.linalg.norm(offsets @ (rotation.as_matrix() / radii).astype(np.float32), axis=-1)
        distance *= np.exp(roughness * self.draw_noise(distance.shape, 2 if radii.max() < 30 else 4))
        fraction = (0.5 + (1 - distance) * radii.min() / 5).clip(0, 1)
        fraction *= ~np.isin(self.body.labels[window], avoided)
        if core:
            cold = (0.5 + (core - distance) * radii.min() / 8).clip(0, 1) * fraction
            self.body.suv[window] *= 1 - self.rng.uniform(0, 0.7) * cold
            fraction -= cold
        pattern = np.exp(texture * self.draw_noise(distance.shape, self.rng.choice([1.2, 2])))
        self.paint(tissue, window, fraction, suv * pattern)

    def paint_tube(self, tissue: Tissue, points: np.ndarray, radius_mm: float, suv: float) -> None:
        """Paint a polyline whose uptake varies along it."""
        window = self.body.grid.window_round(points, radius_mm + 12)
        grid = self.body.grid.crop(window)
        steps = np.linspace(0, len(points) - 1, 40 * len(points))
        line = np.transpose([np.interp(steps, np.arange(len(points)), values) for values in points.T])
        fraction = np.zeros(grid.shape, np.float32)
        fraction[tuple(np.rint(grid.to_index(line)).astype(int).clip(0, np.array(grid.shape) - 1).T)] = 1
        fraction = blur(fraction, [radius_mm / 7] * 3)
        fraction = (1.3 * fraction / fraction.max()).clip(0, 1)
        if tissue == Tissue.OTHER:
            fraction *= ~np.isin(self.body.labels[window], (*_ORGANS, Tissue.LIVER))
        self.paint(tissue, window, fraction, suv * np.exp(0.35 * self.draw_noise(grid.shape, 2)))

    def vary_heart(self) -> None:
        base, blood_suv = self.marks["lv_base"], 0.8 * self.liver_suv
        if self.occurs(0.35):
            self.scale_tissue(Tissue.HEART, base, blood_suv, self.draw(0.4, 3))
            return
        self.scale_tissue(Tissue.HEART, base, blood_suv, 0.02)
        if self.occurs(0.15):
            return
        axis = self.jitter(self.marks["lv_apex"] - base, 10)
        base, length_mm = self.jitter(base, 7), np.clip(np.linalg.norm(axis), 60, 95)
        axis /= np.linalg.norm(axis)
        window, offsets = self.body.get_offsets(base + 25 * axis, 90)
        radius_mm, wall_mm, suv = self.rng.uniform(20, 35), self.rng.uniform(4, 11), self.draw(3.5, 22)
        right = np.cross(axis, (0, 0, 1))

        def make_wall(centre: np.ndarray, half_length_mm: float, half_width_mm: float) -> tuple:
            relative = offsets - centre.astype(np.float32)
            along = relative @ axis.astype(np.float32)
            across = np.maximum((relative**2).sum(axis=-1) - along**2, 0)
            return (
                np.sqrt((along / half_length_mm) ** 2 + across / half_width_mm**2) - 1
            ) * half_width_mm, along

        centre = (0.3 * length_mm - 25) * axis
        distance, along = make_wall(centre, 0.7 * length_mm, radius_mm)
        wall = (0.5 + (wall_mm - np.abs(distance)) / 5).clip(0, 1) * (along > -0.35 * length_mm)
        gradient = np.exp(-self.rng.choice([0, 0, 0.5, 1.2]) * (along / length_mm + 0.3).clip(0))
        wall *= gradient * np.exp(self.draw(0.08, 0.5) * self.draw_noise(wall.shape, 4)).clip(0, 1.6)
        chambers = (
            (centre + 24 * right, 0.6 * length_mm, 1.1 * radius_mm),
            (-52 * axis + (0, 0, 10), 22, 22),
        )
        for chamber in (*chambers, (-35 * axis + 48 * right, 24, 22)):
            if self.occurs(0.35):
                thin_wall = (1 - np.abs(make_wall(*chamber)[0]) / 6).clip(0) * (distance > 0)
                thin_wall *= np.exp(0.4 * self.draw_noise(wall.shape, 2))
                wall = np.maximum(wall, self.rng.uniform(0.1, 0.5) * thin_wall)
        if self.occurs(0.5):  # a papillary muscle
            muscle = np.linalg.norm(offsets - self.jitter(centre - 0.6 * radius_mm * right, 5), axis=-1)
            wall = np.maximum(wall, self.rng.uniform(0.6, 1.4) * (2 - muscle / 6).clip(0, 1))
        wall *= self.body.labels[window] != Tissue.LESION
        self.paint(Tissue.HEART, window, wall, suv)

    def vary_kidneys(self) -> None:
        urine_suv, gain, cortex_suv = self.draw(7, 60), self.draw(0.4, 1.8), self.draw(2.5, 6)
        has_calyces, has_cortex = self.occurs(0.55), self.occurs(0.25)
        self.scale_tissue(Tissue.KIDNEY, self.marks["l2"], self.liver_suv, gain)
        for side in SIDES:
            upper, lower, pelvis = (
                self.marks[f"{side}_{name}"] for name in ("upper_pole", "lower_pole", "pelvis")
            )
            if self.occurs(0.04):  # nephrectomy
                voxels = self.body.select_capsule(upper, lower, 34)
                self.body.suv[voxels] = self.body.suv[voxels].clip(0, 0.8)
                self.body.labels[voxels] = Tissue.OTHER
                continue
            if has_cortex:
                radii_mm = (24, 24, 20 + (upper[2] - lower[2]) / 2)
                self.paint_blob(
                    Tissue.KIDNEY, (upper + lower) / 2, radii_mm, cortex_suv, texture=0.15, core=0.4
                )
            for _ in range(self.rng.integers(2, 8) * has_calyces):
                centre = self.jitter(lower + self.rng.uniform(-0.05, 1.05) * (upper - lower), (8, 7, 3))
                self.paint_blob(Tissue.KIDNEY, centre, self.draw(4, 9.5), urine_suv * self.draw(0.4, 1.2))
            if self.occurs(0.5):
                radii_mm = self.draw(5, 13) * np.array([1, 0.85, self.draw(1, 1.7)])
                self.paint_blob(
                    Tissue.KIDNEY, self.jitter(pelvis, 4), radii_mm, urine_suv * self.draw(0.7, 1.5)
                )
            if self.occurs(0.55):
                course = self.body.get_ureter(side)
                course[1:] += self.rng.normal(0, 6, (4, 3))
                start = self.rng.uniform(-0.5, 3.2)
                steps = np.linspace(start, start + self.rng.uniform(0.7, 3.5), 8).clip(0.3, 4)
                points = np.transpose([np.interp(steps, range(5), values) for values in course.T])
                self.paint_tube(Tissue.URETER, points, self.draw(2.5, 5), urine_suv * self.draw(0.8, 2))

    def vary_bladder(self) -> None:
        centre = self.marks["bladder"]
        if self.occurs(0.35):
            self.scale_tissue(Tissue.BLADDER, centre, 1.5, self.draw(0.3, 2.5))
            return
        window = self.body.grid.window_round(centre, 100)
        inside = self.body.labels[window] == Tissue.BLADDER
        self.body.suv[window][inside] = 1.1 * self.liver_suv / 2
        self.body.labels[window][inside] = Tissue.OTHER
        if self.occurs(0.07):  # catheterised
            return
        size_mm = self.draw(14, 56)
        radii_mm = size_mm * np.exp(self.rng.normal((0.1, 0.05, (size_mm - 48) / 65), 0.17))
        centre = self.jitter(centre + (0, -0.15 * size_mm + 4, radii_mm[2] - 18), (7, 7, 5))
        suv = self.draw(6, 100) * (25 / size_mm) ** 0.5
        self.paint_blob(Tissue.BLADDER, centre, radii_mm, suv, self.draw(0.04, 0.22), self.draw(0.01, 0.1))

    def vary_head(self) -> None:
        self.scale_tissue(Tissue.BRAIN, self.marks["cerebellum"] + (0, -30, 40), 2, self.draw(0.45, 1.6))
        self.scale_tissue(Tissue.PHARYNX, self.marks["pharynx"], 1.5, self.draw(0.7, 2))
        pairs = (  # centre, distance from the midline, radii, probability, tissue
            (self.marks["pharynx"] + (0, 0, 10), 17, (7, 8, 13), 0.45, Tissue.PHARYNX),
            (self.marks["larynx"], 6, (5, 9, 6), 0.25, Tissue.PHARYNX),
            (self.marks["palate"] + (0, -25, -48), 11, (5, 13, 7), 0.2, Tissue.PHARYNX),
            (self.marks["larynx"] + (0, 30, -25), 50, (16, 8, 14), 0.06, Tissue.OTHER),  # brown fat
        )
        for centre, distance_mm, radii_mm, probability, tissue in pairs:
            if self.occurs(probability):
                centre, suv, size = self.jitter(centre, (2, 4, 5)), self.draw(5, 13), self.draw(0.8, 1.3)
                for sign in SIDES.values():
                    position = self.jitter(centre + (sign * distance_mm, 0, 0), 1.5)
                    self.paint_blob(
                        tissue, position, np.multiply(radii_mm, size), suv * self.draw(0.85, 1.15)
                    )

    def draw_abdominal_point(self) -> np.ndarray:
        """Draw a point where bowel may lie."""
        height = self.rng.uniform(-0.9, 1.7)
        if height < 0:
            return self.jitter(
                self.marks["l5"] - height * (self.marks["bladder"] - self.marks["l5"]), (35, 35, 10)
            )
        left_mm = self.rng.uniform(-115, 115)
        spine = self.marks["l5"] + height * (self.marks["l2"] - self.marks["l5"])
        return spine + (left_mm, -self.rng.uniform(50 - 0.45 * abs(left_mm), 95 - 0.3 * abs(left_mm)), 0)

    def vary_other_tissue(self) -> None:
        marks = self.marks
        for _ in range(self.rng.choice([0, 1, 2, 4])):
            centre, suv = self.draw_abdominal_point(), self.draw(4.5, 14)
            if self.occurs(0.5):
                radii_mm = self.draw(8, 28) * np.exp(self.rng.normal(0, 0.25, 3))
                self.paint_blob(
                    Tissue.OTHER, centre, radii_mm, suv * self.draw(1, 2), 0.15, 0.2, avoided=_ORGANS
                )
            else:
                steps = self.rng.normal(0, (16, 7, 16), 3) + self.rng.normal(
                    0, (14, 7, 14), (self.rng.integers(2, 7), 3)
                )
                self.paint_tube(Tissue.OTHER, centre + steps.cumsum(axis=0), self.draw(5, 12), suv)
        if self.occurs(0.15):  # stomach
            centre = self.jitter(marks["lv_base"] + (25, -20, -75), 10)
            self.paint_blob(Tissue.OTHER, centre, (22, 40, 24), self.draw(4, 9), 0.15, 0.2, 0.5, _ORGANS)
        if self.occurs(0.12):  # stimulated marrow
            spine, suv = np.array([marks[name] for name in ("l5", "l2", "t9", "t3")]), self.draw(3.8, 8)
            for z in np.arange(spine[0, 2], spine[-1, 2], self.rng.uniform(25, 32)):
                centre = np.array([np.interp(z, spine[:, 2], values) for values in spine.T])
                self.paint_blob(Tissue.OTHER, centre, (17, 14, 10), suv * self.draw(0.85, 1.15))
        if self.occurs(0.2):  # injection site, or urine on the skin
            is_arm = self.occurs(0.6)
            arm = marks["t3"] + (self.rng.choice([-190, 190]), -20, self.rng.choice([-230, 170]))
            centre = (
                self.jitter(arm, (15, 30, 40))
                if is_arm
                else self.jitter(marks["bladder"] + (0, -45, -110), 18)
            )
            self.paint_blob(Tissue.OTHER, centre, self.rng.uniform(5, 14, 3), self.draw(6, 80))
        self.scale_tissue(Tissue.LESION, marks["lv_base"], 2, self.draw(0.6, 2.5))
        if self.occurs(0.08):  # another tracer
            window = self.body.grid.window_round(marks["liver"], 130)
            is_liver = blur(self.body.labels[window] == Tissue.LIVER, [3] * 3) > 0.05
            is_liver &= blur(self.body.suv[window], [1] * 3) > 0.75 * self.liver_suv
            self.body.suv[window] *= 1 + self.draw(0.5, 4) * blur(is_liver, [0.7] * 3)
        elif self.occurs(0.06):  # a wrong weight or dose
            self.body.suv *= self.draw(1.4, 2.4)

    def draw_tumour_site(self) -> tuple[np.ndarray, float]:
        """Draw a tumour's centre, and the maximum radius at that site."""
        marks, sign = self.marks, self.rng.choice([-1, 1])
        side = "left" if sign > 0 else "right"
        chest = marks["t9"] + self.rng.uniform(-0.15, 1.1) * (marks["t3"] - marks["t9"])
        lumbar = marks["l5"] + self.rng.uniform(0, 1.4) * (marks["l2"] - marks["l5"])
        direction = self.rng.normal(0, 1, 3)
        direction /= np.linalg.norm(direction)
        sites = (  # weight, centre, SD, maximum radius
            (5, chest + (sign * 70, -25, 0), (25, 38, 10), 55),  # lung
            (4, chest + (0, -55, 25), (28, 22, 10), 50),  # mediastinum and hila
            (2.5, (marks["lv_base"] + marks["lv_apex"]) / 2 + 66 * direction, 6, 35),
            (1.5, marks["liver"], 28, 45),
            (0.7, marks["spleen"], 10, 50),
            (2.5, marks[f"{side}_upper_pole"] + (-sign * 14, -14, 32), (8, 7, 6), 24),  # adrenal gland
            (0.4, marks[f"{side}_lower_pole"] + 25 * direction, 8, 40),
            (2.5, lumbar + (sign * 15, -32, 0), (14, 7, 5), 45),  # para-aortic nodes
            (1, lumbar if self.occurs(0.5) else chest, 6, 20),  # vertebra
            (0.8, self.draw_abdominal_point(), 5, 45),
            (
                1.5,
                (marks["l5"] + marks["bladder"]) / 2 + (sign * 50, 0, -15),
                (12, 20, 35),
                35,
            ),  # iliac nodes
            (2.5, marks["bladder"] + (0, 35, -8), (12, 22, 30), 38),  # prostate, cervix, rectum
            (1.2, marks["bladder"] + (0, 10, 62), (15, 15, 10), 45),  # uterus, ovary
            (2.5, marks["pharynx"], (12, 12, 24), 22),
            (1.5, marks["larynx"] + (sign * 40, 18, 0), (14, 14, 35), 28),  # cervical nodes
            (0.3, marks["cerebellum"] + (0, -35, 45), 25, 20),
            (2, marks["bladder"] + (sign * 85, 0, -140), (25, 30, 90), 70),  # thigh
            (3, marks["t9"] + (0, -30, -80), (100, 60, 220), 45),
        )
        weights = np.array([site[0] for site in sites])
        _, centre, sd_mm, max_radius_mm = sites[self.rng.choice(len(sites), p=weights / weights.sum())]
        return self.jitter(centre, sd_mm), max_radius_mm

    def paste_sarcoma(
        self, centre: np.ndarray, radius_mm: float, suv: float, avoided: tuple[Tissue, ...]
    ) -> None:
        """Paint the uptake of a real tumour, rotated and resized."""
        patterns = load_sarcomas()
        pattern = patterns[self.rng.integers(len(patterns))]
        window, offsets = self.body.get_offsets(centre, 1.3 * radius_mm + 5)
        scale = np.mean(pattern.shape) / (2 * radius_mm)
        indices = scale * offsets @ Rotation.random(rng=self.rng).as_matrix() + np.array(pattern.shape) / 2
        values = ndimage.map_coordinates(pattern, np.moveaxis(indices, -1, 0), order=1)
        self.paint(Tissue.LESION, window, ~np.isin(self.body.labels[window], avoided), 1 + suv * values)

    def plant_tumour(self) -> None:
        centre, max_radius_mm = self.draw_tumour_site()
        voxel = self.body.grid.nearest(centre)
        host, suv = self.body.labels[voxel], self.draw(4.5, 24)
        if self.body.suv[voxel] < 0.2 or host in (Tissue.HEART, Tissue.BLADDER):
            return
        radius_mm = self.draw(16 if host == Tissue.KIDNEY else 7.5, max_radius_mm)
        avoided = tuple(organ for organ in _ORGANS if organ != host)
        if host == Tissue.BRAIN:
            suv = self.draw(2, 3.5) * max(self.body.suv[voxel], 7)
        if radius_mm > 15 and host != Tissue.BRAIN and self.occurs(0.5):
            self.paste_sarcoma(centre, 1.2 * radius_mm, self.draw(4, 18), avoided)
            return
        for _ in range(self.rng.choice([1, 1, 1, 2, 4])):
            core = self.rng.uniform(0.3, 0.75) * (radius_mm > 18 and self.occurs(0.35))
            radii_mm = radius_mm * np.exp(self.rng.normal(0, (0.15, 0.15, 0.25)))
            self.paint_blob(
                Tissue.LESION,
                centre,
                radii_mm,
                suv,
                self.draw(0.02, 0.25),
                self.draw(0.04, 0.35),
                core,
                avoided,
            )
            centre, radius_mm = self.jitter(centre, 0.9 * radius_mm), max(0.8 * radius_mm, 7)

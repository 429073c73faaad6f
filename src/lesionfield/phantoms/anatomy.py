"""A synthetic body from thighs to head, with its origin at the centre of the chest."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from lesionfield.phantoms.shapes import Shape, make_column, make_ellipsoid, make_tube, make_vessel_tree


@dataclass(frozen=True)
class Tissue:
    """A tissue's values on CT, on FDG PET, and on fat-suppressed DWI (signal at b = 0, and ADC)."""

    hu: float
    suv: float
    signal: float
    adc_mm2_s: float

    def compute_signal(self, b: float) -> float:
        """Return the diffusion signal at b-value `b`."""
        return self.signal * float(np.exp(-b * self.adc_mm2_s))


AIR = Tissue(-1000, 0.0, 0, 0.0)
FAT = Tissue(-100, 0.3, 70, 0.5e-3)
MUSCLE = Tissue(45, 0.7, 170, 1.4e-3)
LUNG = Tissue(-830, 0.45, 12, 1.5e-3)
BONE = Tissue(620, 0.8, 40, 0.5e-3)
MARROW = Tissue(190, 1.5, 150, 0.5e-3)
BLOOD = Tissue(60, 1.7, 520, 12e-3)
HEART = Tissue(50, 2.4, 260, 4e-3)
LIVER = Tissue(62, 2.3, 330, 1.15e-3)
SPLEEN = Tissue(52, 1.9, 720, 0.85e-3)
KIDNEY = Tissue(35, 3.4, 760, 1.9e-3)
BOWEL = Tissue(28, 1.3, 300, 1.7e-3)
FLUID = Tissue(8, 0.4, 900, 3e-3)
URINE = Tissue(8, 14.0, 900, 3e-3)
NERVE = Tissue(35, 1.0, 620, 0.9e-3)
BRAIN = Tissue(35, 7.5, 620, 0.8e-3)

LIVER_POINT = (-52.0, 38.0, -128.0)  # the centre of a 3 cm sphere of homogeneous liver

# Cross-sections: z, half width, half depth, y of the centre.
_SKIN = np.array(
    [(-700, 150, 80, 10), (-520, 172, 105, 10), (-430, 168, 108, 8), (-290, 150, 104, 2),
     (-150, 160, 114, -2), (-20, 163, 116, -3), (70, 166, 108, 3), (135, 170, 84, 18),
     (160, 140, 68, 28), (190, 62, 58, 34), (240, 56, 60, 30), (275, 70, 90, 14),
     (345, 77, 98, 16), (395, 58, 76, 16), (420, 15, 20, 16)], float
)  # fmt: skip
_CAVITY = np.array(
    [(-480, 55, 45, 0), (-390, 105, 62, -8), (-290, 118, 74, -4), (-150, 134, 90, -4), (-60, 134, 91, -4),
     (20, 126, 86, 0), (80, 108, 70, 8), (120, 80, 48, 20), (140, 45, 25, 26)], float
)  # fmt: skip

Part = tuple[Shape, Tissue]


@lru_cache(maxsize=2)
def build_body(inhaled_mm: float = 0.0) -> tuple[Part, ...]:
    """Return the organs in painting order, with the abdominal ones shifted down by `inhaled_mm`."""
    cavity = make_column(_CAVITY)
    wall = [
        (make_column(_SKIN), FAT),
        (make_column(_SKIN - (0, 11, 10, 0)), MUSCLE),
        (_build_ribs(cavity), BONE),
    ]
    abdomen = [(shape.shift_down(inhaled_mm), tissue) for shape, tissue in _build_abdomen(cavity)]
    return (*wall, (cavity, FAT), *_build_chest(cavity), *abdomen, *_build_spine(), *_build_head_and_limbs())


def _build_ribs(cavity: Shape) -> Shape:
    def depth(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
        level = z - 0.38 * y
        rib_offset = (np.mod(level, 27) - 13.5) * 0.6
        rib = 4.2 - np.sqrt((cavity.depth(x, y, z) + 5) ** 2 + rib_offset**2)
        return np.minimum(np.minimum(rib, level + 216), y + 76)

    return Shape(np.array([-150, -108, -260]), np.array([150, 100, 150]), depth)


def _build_chest(cavity: Shape) -> list[Part]:
    parts = [(make_ellipsoid((0, -92, 15), (15, 6, 75)), BONE)]
    for side in (-1, 1):
        lung = make_ellipsoid((side * 80, 6, -5), (68, 118, 150)).intersect(cavity)
        parts.append((lung, LUNG))
        directions = [
            (1, 0.1, 1.3),
            (1, -1, 0.4),
            (1, 1, 0.3),
            (1, 0.7, -1.2),
            (1, -0.3, -0.5),
            (0.6, 1.2, -0.3),
        ]
        for number, (x, y, z) in enumerate(directions):
            vessels = make_vessel_tree(
                (side * 26, 8, 12), (side * x, y, z), 27, 4.4, lung, seed=10 + number + 9 * side
            )
            parts += [(vessel, BLOOD) for vessel in vessels]
    return [
        *parts,
        (make_ellipsoid((4, -22, 30), (34, 62, 100)).intersect(cavity), FAT),
        (make_ellipsoid((20, -36, -42), (60, 48, 52)), HEART),
        (make_ellipsoid((34, -36, -44), (28, 26, 30)), BLOOD),
        (make_ellipsoid((-12, -36, -36), (24, 30, 34)), BLOOD),
        (make_tube((-4, -34, -10), (-6, -28, 58), 16), BLOOD),
        (make_tube((-6, -28, 62), (22, 30, 62), 13), BLOOD),
        (make_tube((24, 34, 58), (22, 36, -90), 12), BLOOD),
        (make_tube((22, -30, 16), (30, 6, 20), 12), BLOOD),
        (make_tube((14, -8, 16), (-28, 4, 12), 9), BLOOD),
        (make_tube((-2, 10, 230), (-3, 14, 42), 8), AIR),
        (make_tube((-3, 14, 42), (-30, 20, 18), 5.5), AIR),
        (make_tube((-3, 14, 42), (34, 22, 4), 5), AIR),
    ]


def _build_abdomen(cavity: Shape) -> list[Part]:
    rng = np.random.default_rng(3)
    liver = make_ellipsoid((-68, -2, -148), (78, 100, 84)).intersect(cavity)
    parts = [(make_ellipsoid((72, 0, -185), (80, 112, 95)).intersect(cavity), FAT)]
    for centre in rng.uniform((-70, -52, -410), (90, 0, -215), (26, 3)):
        parts.append((make_tube(centre, centre + rng.normal(0, 16, 3), 12).intersect(cavity), BOWEL))
    parts += [(liver, LIVER), (make_ellipsoid((-8, -52, -130), (70, 38, 42)).intersect(cavity), LIVER)]
    for number, direction in enumerate([(-1, 0.1, -0.5), (-1, -0.9, -0.3), (-0.5, -1, 0.7), (-1, 0, 0.9)]):
        parts += [
            (vessel, BLOOD)
            for vessel in make_vessel_tree((-22, -6, -152), direction, 30, 4.6, liver, seed=number)
        ]
    for side in (-1, 1):
        parts.append((make_ellipsoid((side * 62, 44, -248 + side * 10), (26, 25, 52)), KIDNEY))
        parts.append((make_ellipsoid((side * 52, 39, -248 + side * 10), (12, 9, 22)), FLUID))
    return [
        *parts,
        (make_ellipsoid((98, 44, -150), (36, 50, 56)).intersect(cavity), SPLEEN),
        (make_ellipsoid((68, -22, -152), (36, 32, 42)), BOWEL),
        (make_ellipsoid((68, -20, -152), (28, 23, 33)), FLUID),
        (make_ellipsoid((68, -36, -150), (20, 9, 22)), AIR),
        (make_ellipsoid((-46, -56, -196), (14, 18, 24)), FLUID),
        (make_tube((22, 36, -90), (8, 20, -370), 11), BLOOD),
        (make_tube((-20, 10, -80), (-18, 16, -370), 10), BLOOD),
        (make_ellipsoid((0, -20, -458), (32, 28, 24)), URINE),
    ]


def _build_spine() -> list[Part]:
    parts = [(make_tube((0, 58, -430), (0, 58, 250), 17), MUSCLE)]
    z, height = -430.0, 36.0
    while z < 250:
        radius, top = 0.38 * height + 8, z + height - 6
        outer, inner = (radius, 0.9 * radius, 56), (radius - 3, 0.9 * radius - 3, 56)
        parts += [
            (make_column([(z, *outer), (top, *outer)]), BONE),
            (make_column([(z + 2, *inner), (top - 2, *inner)]), MARROW),
            (make_ellipsoid((0, 82, z + height / 2), (14, 12, 0.45 * height)), BONE),
            (make_tube((-26, 90, z + height / 2), (26, 90, z + height / 2), 4.5), BONE),
            (make_tube((0, 90, z + height / 2), (0, 100, z + 4), 4), BONE),
        ]
        z, height = z + height, height - 0.7
    skin = make_column(_SKIN - (0, 6, 6, 0))
    canal = [
        (make_tube((0, 80, -400), (0, 80, 270), 7.5), FLUID),
        (make_tube((0, 80, -260), (0, 80, 270), 4), NERVE),
    ]
    return [(shape.intersect(skin), tissue) for shape, tissue in parts + canal]


def _build_head_and_limbs() -> list[Part]:
    parts = [
        (make_ellipsoid((0, 16, 340), (69, 89, 68)), BONE),
        (make_ellipsoid((0, 16, 340), (63, 83, 62)), BRAIN),
    ]
    for side in (-1, 1):
        parts += [
            (make_tube((side * 18, -46, 122), (side * 128, 8, 142), 7), BONE),
            (make_ellipsoid((side * 134, 22, 118), 21), BONE),
            (make_tube((side * 70, 90, 60), (side * 116, 62, 86), 5), BONE),
            (make_tube((side * 25, 66, -420), (side * 122, 12, -385), 13), BONE),
            (make_tube((side * 112, 16, -395), (side * 78, 6, -480), 14), BONE),
            (make_ellipsoid((side * 88, 6, -492), 24), BONE),
            (make_tube((side * 116, 14, -515), (side * 88, 10, -700), 16), BONE),
        ]
    return parts

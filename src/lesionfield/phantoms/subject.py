"""The parameters and the ground truth of a phantom."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta

import numpy as np

from lesionfield.model import Grid, Point, Scan, Study, Volume
from lesionfield.model.grid import to_point
from lesionfield.phantoms.anatomy import Tissue
from lesionfield.phantoms.shapes import Shape, compute_positions, make_lobed_sphere

_FIRST_VISIT = datetime(2024, 3, 4, 10, 30)


@dataclass(frozen=True)
class Tumour:
    """A lesion to simulate. Its centre is in body coordinates, which equal the scan's if there is no motion.

    Attributes:
        signal: Its diffusion signal at b = 0. The liver's is 330.
        form: The seed of its lobes.
    """

    name: str
    centre: Point
    diameter_mm: float
    suv: float = 9.0
    hu: float = 38.0
    signal: float = 700.0
    adc_mm2_s: float = 1.0e-3
    form: int = 1

    @property
    def shape(self) -> Shape:
        """The lesion's solid."""
        return make_lobed_sphere(self.centre, self.diameter_mm, self.form)

    @property
    def tissue(self) -> Tissue:
        """The lesion's image values."""
        return Tissue(self.hu, self.suv, self.signal, self.adc_mm2_s)

    def treated(self, *, diameter: float = 1.0, suv: float = 1.0, adc: float = 1.0) -> Tumour:
        """Return this lesion with its size and values multiplied by `diameter`, `suv` and `adc`."""
        return replace(
            self, diameter_mm=self.diameter_mm * diameter, suv=self.suv * suv, adc_mm2_s=self.adc_mm2_s * adc
        )


@dataclass(frozen=True, eq=False)
class PhantomLesion:
    """The ground truth of one lesion in the scan; for DWI, in the image at the highest b.

    Attributes:
        tumour: The simulated lesion, with its true SUV and ADC.
        mask: On a crop of the scan's grid.
        click: Its centre.
        box: A loose box with uneven margins.
        slice_box: The same box on the click's slice alone.
    """

    tumour: Tumour
    mask: Volume
    click: Point
    box: tuple[Point, Point]
    slice_box: tuple[Point, Point]

    @classmethod
    def from_tumour(cls, tumour: Tumour, grid: Grid, motion: np.ndarray) -> PhantomLesion:
        """Rasterise `tumour` on `grid` after the rigid `motion` of the body."""
        click = (motion @ (*tumour.centre, 1))[:3]
        crop = grid.crop(grid.window_round(click, 0.65 * tumour.diameter_mm))
        mask = Volume(crop, tumour.shape.depth(*compute_positions(crop.moved(np.linalg.inv(motion)))) >= 0)
        corner_offsets = (0.6 * tumour.diameter_mm + np.array([[7, 10, 8], [9, 7, 11]])) * [[-1], [1]]
        box, slice_box = (
            click + (corner_offsets * axis_mask) @ np.array(grid.axes) for axis_mask in ((1, 1, 1), (0, 1, 1))
        )
        first, second, third, fourth = map(to_point, np.round([*box, *slice_box], 1))
        return cls(tumour, mask, to_point(click.round(1)), (first, second), (third, fourth))

    def dice(self, mask: Volume) -> float:
        """Return the Dice coefficient between this lesion and `mask`, on the scan's grid."""
        intersection = np.count_nonzero(mask.mask_on(self.mask.grid) & self.mask.array)
        return 2 * intersection / (np.count_nonzero(mask.array) + np.count_nonzero(self.mask.array))


@dataclass(frozen=True, eq=False)
class Phantom:
    """A simulated scan with its truth. `truth`, `click` and `box` are those of the first lesion.

    Attributes:
        liver: A point in homogeneous liver, for PERCIST's reference.
    """

    scan: Scan
    truths: tuple[PhantomLesion, ...]
    liver: Point

    @property
    def truth(self) -> Volume:
        """The lesion's mask, on a crop of the scan's grid."""
        return self.truths[0].mask

    @property
    def click(self) -> Point:
        """The lesion's centre."""
        return self.truths[0].click

    @property
    def box(self) -> tuple[Point, Point]:
        """A loose box around the lesion."""
        return self.truths[0].box


def make_study(patient: str, day: int, protocol: str) -> Study:
    """Return the metadata of a visit `day` days after the first."""
    return Study(patient, _FIRST_VISIT + timedelta(days=day), "lesionfield phantom", protocol)


def make_rigid_transform(
    shift_mm: Point = (0, 0, 0), degrees: Point = (0, 0, 0), about: Point = (0, 0, 0)
) -> np.ndarray:
    """Return the 4×4 matrix of a rotation by the vector `degrees` around `about`, followed by `shift_mm`."""
    from scipy.spatial.transform import Rotation

    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_rotvec(degrees, degrees=True).as_matrix()
    matrix[:3, 3] = np.add(about, shift_mm) - matrix[:3, :3] @ about
    return matrix

"""The flag registry: reasons to review a segmentation or measurement, or why a measurement is absent."""

from collections.abc import Iterable
from enum import Enum, unique
from typing import Any

from lesionfield.errors import Message


@unique
class Flag(Enum):
    """A member's name determines its stored code, and its value is its message template.

    >>> flags = [Flag.SPLIT(neighbour="Adeno lesion")]
    >>> flags[0].code, Flag.SPLIT.is_in(flags), Flag.NO_LESION.is_in(flags)
    ('split', True, False)
    """

    # The scan
    FAULTY_SCAN = "The stored outline has only its size, since this scan is now refused. {cause}"
    NO_SUV = "There is no SUV: {cause}"
    TWO_INJECTION_TIMES = "The headers state two times of injection. The one that has a date was used."
    DATES_IGNORED = "The dates of injection and scan do not fit, so only their times of day were used."
    SERIES_TIME_IGNORED = (
        "The series time is {minutes:.0f} min from what the frame times give. Those were used."
    )
    STALE_SUV_FACTOR = (
        "The scanner's own SUV factor does not fit the dose, weight and times, as after a later edit. "
        "The SUV is from the dose, weight and times."
    )
    INJECTION_UNUSED = (
        "The PET is already in SUV, and its headers do not say from what injection, "
        "so the dose, time or half-life that was given is not used."
    )
    CT_OF_OTHER_STUDY = (
        "The CT is from another study, so the PET was used alone. To use it, give <pet={pet}> <ct={ct}>."
    )
    INPUT_UNUSED = "Only the images that were named are used, and no series of the other input."
    DAMAGED_FILES = "Damaged DICOM files were left out: {count}."
    LOSSY = "The {image} has been through lossy compression, so its values are approximate."
    REGRIDDED = (
        "The {image} slices are {fault}, so they were put on a regular grid "
        "with slices {step_mm:.3g} mm apart."
    )
    MISSING_SLICES = (
        "The {image} has {length_mm:.3g} mm of slices missing. "
        "The others keep their places, and a lesion that reaches a gap is refused."
    )
    INCOMPLETE_SLICES = "{count} slices lack a b-value or a direction. A lesion that reaches one is refused."
    SLICES_LEFT_OUT = "{count} slices of series {series} lie beyond the other series, and were left out."
    STATIONS_JOINED = "The DWI was joined from {count} stations, whose signals were multiplied by {gains}."
    MAP_STATIONS_JOINED = "The ADC map was joined from {count} stations."
    UNEQUAL_ECHO_TIMES = "The joined series differ in their echo times, so no ADC is fitted across them."
    UNEQUAL_GAINS = (
        "The b-values are in separate series whose gains differ, by their receivers, their noise or their "
        "decay, so no ADC is fitted across them."
    )
    REGISTERED = "The PET was aligned to the CT by rigid registration. Check the fit in registration.png."

    # Segmentation
    NO_LESION = "There seems to be no lesion at the click. Check its position."
    INSISTED = "No lesion was found at the click, so the outline rests on the added point. Check it."
    SCAN_EDGE = "The outline reaches the edge of the scan: the lesion may not be wholly in the images."
    BOX_EDGE = "The outline reaches the box: the lesion may go on beyond it. Check it, or widen the box."
    SPLIT = "The outline ran into that of {neighbour}: the shared part was split between them."
    SEPARATE_PIECES = (
        "The points lie in separate pieces, which are measured as one lesion. Make them two if they are."
    )
    UNSTEADY = "The outline changes when the click moves a little. Check it, or add a box or more points."
    UNCLEAR_EXTENT = (
        "One click leaves the lesion's extent in doubt. Check that the outline holds all of it and no "
        "neighbour, or add a box."
    )
    UNCLEAR_EDGE = "Much of the lesion's edge is unclear in the images. Check the outline."
    METHODS_DISAGREE = "The outline disagrees with that of the paper's method, {method}. Check it."
    UNDER_THRESHOLD = (
        "A clicked voxel misses the threshold of {level:.4g}, so it stays outside. Check the outline."
    )
    THRESHOLD_PARTED = "The removed piece was joined to the lesion, and was parted from it along the valley."
    NO_CT = "The scan has no CT, so guo2014 used the PET alone."
    UNSETTLED = "On the clicked slice the lesion could not be told from what surrounds it. Check the outline."
    MAY_BE_NORMAL_UPTAKE = "This may be normal uptake of the {organ}. If it is, set it aside."
    SMALL_HOT_FOCUS = "It is under {min_ml:g} mL, but hotter than every lesion. Include it or set it aside."
    LIVER_OVER_THRESHOLD = (
        "The liver's SUV of {liver_suv:.1f} reaches the threshold, so the rule does not apply. "
        "Check the tracer, the weight and the dose."
    )
    OTHER_TRACER = "Normal uptake is recognised only for FDG, and the tracer is {tracer}. Check this region."
    IN_UNNAMED_LABEL = (
        "It lies in a label of the excluded map that has no name, and may be a tumour of that organ. "
        "Choose the labels with <exclude_roi>."
    )
    JOINS_NORMAL_UPTAKE = "It runs into normal uptake of the {organ}, which was cut off. Check the border."

    # Imported masks
    IMPORT_CLIPPED = "Up to 1% of the imported outline lies outside the {image} and is left out."
    IMPORT_RESAMPLED = (
        "The imported outline holds {drawn_ml} mL on its own grid, and {placed_ml} mL on the {image}'s."
    )
    IMPORT_MOVED = "The imported outline was drawn in the PET's frame, and was moved with the PET."

    # Structures for planning
    PARTIAL_CYCLE = "Its {count} phases omit part of the respiratory cycle, so the ITV may be too small."
    OUTSIDE_PHASES = (
        "On the planning CT it lies {distance_mm:.0f} mm outside its range in the 4-D CT, as in a "
        "breath-hold. The ITV includes both. For no ITV, give <phases=none>."
    )
    MARGIN_CUT = "The margin reaches the edge of the images, and is cut off there."

    # The measurements
    OUTSIDE_PET = "The lesion lies outside the PET, so it has no SUV."
    PARTLY_IN_PET = "Only {share:.0%} of the lesion lies within the PET. Its SUVs describe that part."
    HOT_NEIGHBOUR = "SUVpeak exceeds SUVmax, because its sphere takes in hotter tissue beside the outline."
    IMPLAUSIBLE_SUV_MAX = "SUVmax is not plausible. Check the PET's units, the dose and the weight."
    SINGLE_B_VALUE = "The scan has a single b-value, so there is no ADC."
    BLANK_B_IMAGE = "The b{image} image is blank at the lesion, so there is no ADC."
    OUTSIDE_ADC_MAP = "The lesion is not wholly within the scanner's ADC map, so that map gives no ADC."
    BLANK_ADC_MAP = "The scanner's ADC map is zero in {share:.0%} of the outline, where it could fit no ADC."
    FAR_MOVED = "The lesion seems to lie {shift_mm:.0f} mm away at b = {b:g}. Check it there."
    NEAR_NOISE = "At b = {b:g} the lesion's signal is near the noise, so its ADC is doubtful."
    IMPLAUSIBLE_ADC = (
        "The ADC is outside the range of tissue. Check the b-values and the scaling of the images."
    )
    UNCERTAIN_ADC = "The ADC is uncertain by ±{margin:.0%}: the lesion is small or faint for this scan."

    @property
    def code(self) -> str:
        """The stable name in `flag_codes`, such as "scan-edge"."""
        return self.name.lower().replace("_", "-")

    def __call__(self, **parameters: Any) -> Message:
        """Create the flag's message. `parameters` must be JSON-serialisable, because results store them."""
        return Message(self.code, self.value, **parameters)

    def is_in(self, flags: Iterable[Message]) -> bool:
        """Return whether `flags` contains this flag."""
        return any(flag.code == self.code for flag in flags)

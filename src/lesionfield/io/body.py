"""Body size measures for SUV normalisation."""

from collections.abc import Callable

# By SUV Type: maps (weight in kg, height in cm) to (male mass, female mass) in kg.
_MASS_FORMULAS: dict[str, Callable[[float, float], tuple[float, float]]] = {
    "LBM": lambda w, h: (1.10 * w - 120 * (w / h) ** 2, 1.07 * w - 148 * (w / h) ** 2),
    "LBMJAMES128": lambda w, h: (1.10 * w - 128 * (w / h) ** 2, 1.07 * w - 148 * (w / h) ** 2),
    "LBMJANMA": lambda w, h: (9270 * w / (6680 + 216e4 * w / h**2), 9270 * w / (8780 + 244e4 * w / h**2)),
    "IBW": lambda w, h: (48 + 1.06 * (h - 152), 45.5 + 0.91 * (h - 152)),
}

SUV_TYPE_NAMES = {
    "BW": "body weight",
    "LBM": "lean body mass (James, with 120 for men)",
    "LBMJAMES128": "lean body mass (James)",
    "LBMJANMA": "lean body mass (Janmahasatian)",
    "IBW": "ideal body weight",
    "BSA": "body surface area (Du Bois)",
}

_BMI_RANGE = (7.0, 100.0)  # kg/m², from a premature infant to a scanner table's weight limit


def is_plausible_bmi(weight_kg: float | None, height_cm: float | None) -> bool:
    """Return whether `weight_kg` and `height_cm` give a plausible BMI. True if either is None."""
    low, high = _BMI_RANGE
    return not (weight_kg and height_cm) or low <= weight_kg / (height_cm / 100) ** 2 <= high


def compute_mass_kg(suv_type: str, weight_kg: float, height_cm: float, sex: str) -> float:
    """Return the lean or ideal mass for DICOM `suv_type`. `sex` "O" averages the male and female values."""
    male_kg, female_kg = _MASS_FORMULAS[suv_type](weight_kg, height_cm)
    return {"M": male_kg, "F": female_kg, "O": (male_kg + female_kg) / 2}[sex]


def compute_surface_area_cm2(weight_kg: float, height_cm: float) -> float:
    """Return the Du Bois body surface area for `weight_kg` and `height_cm`."""
    return 71.84 * weight_kg**0.425 * height_cm**0.725


def compute_lean_factor(weight_kg: float | None, height_cm: float | None, sex: str | None) -> float | None:
    """Return SUVlbm (James) / SUVbw, or None unless `weight_kg`, `height_cm` and `sex` are plausible."""
    if not (weight_kg and height_cm and sex and is_plausible_bmi(weight_kg, height_cm)):
        return None
    factor = compute_mass_kg("LBMJAMES128", weight_kg, height_cm, sex) / weight_kg
    return factor if factor > 0 else None

"""The units that answers convert between. Any other unit agrees only with itself."""

from fractions import Fraction

# dimension: {names: size}. A name of three letters or more also matches in any case and in the plural.
_TABLE = {
    "%": {"% percent pct": "1"},
    "$": {"$ dollar USD": "1", "cent ¢": "1/100"},
    "€": {"€ euro EUR": "1"},
    "£": {"£ GBP": "1"},
    "¥": {"¥ yen JPY": "1"},
    "₹": {"₹ rupee INR": "1"},
    "length": {
        "mm millimeter millimetre": "0.001",
        "cm centimeter centimetre": "0.01",
        "m meter metre": "1",
        "km kilometer kilometre": "1000",
        "inch inches": "0.0254",
        "ft foot feet": "0.3048",
        "yd yard": "0.9144",
        "mi mile": "1609.344",
    },
    "mass": {
        "mcg μg ug microgram": "0.000001",
        "mg milligram": "0.001",
        "g gram": "1",
        "kg kilogram kilo": "1000",
        "oz ounce": "28.349523125",
        "lb lbs pound": "453.59237",
    },
    "volume": {"ml mL milliliter millilitre": "0.001", "l L liter litre": "1"},
    "time": {
        "ms millisecond": "0.001",
        "s sec second": "1",
        "min minute": "60",
        "h hr hrs hour": "3600",
        "day": "86400",
        "week": "604800",
    },
    "calendar": {"month": "1", "yr year": "12", "decade": "120"},
    "celsius": {"°C celsius": "1"},
    "fahrenheit": {"°F fahrenheit": "1"},
    "degree": {"° degree": "1"},
}
_UNITS = {
    name.lower() if len(name) > 2 else name: (dimension, Fraction(size))
    for dimension, units in _TABLE.items()
    for names, size in units.items()
    for name in names.split()
}


def known_unit(name: str) -> tuple[str, Fraction] | None:
    """The unit's dimension and size."""
    if len(name) <= 2:
        return _UNITS.get(name)
    name = name.lower()
    return _UNITS.get(name) or (_UNITS.get(name.removesuffix("s")) if len(name) > 3 else None)

"""Formatting of estimates to the precision that their standard deviation justifies."""

import math

_DEFAULT_DIGITS = 6
_MIN_DIGITS = 2
_MAX_DIGITS = 15
# Below this magnitude the whole integer part is written: 910 is easier to read than 9.1e+02.
_MAX_POSITIONAL_VALUE = 1e5


def format_with_sd(value: float, sd: float) -> str:
    """Return "value ± sd", both rounded to the second significant digit of `sd`."""
    return f"{format_to_precision(value, sd, 2)} ± {format_to_precision(sd, sd, 2)}"


def format_to_precision(value: float, sd: float, sd_digits: int) -> str:
    """Format `value` down to the decimal position of the last of the first `sd_digits` significant digits of `sd`."""
    digits = _DEFAULT_DIGITS
    if value and sd:
        digits = sd_digits + math.floor(math.log10(abs(value))) - math.floor(math.log10(sd))
    integer_digits = len(f"{abs(value):.0f}") if abs(value) < _MAX_POSITIONAL_VALUE else 0
    digits = min(max(digits, integer_digits, _MIN_DIGITS), _MAX_DIGITS)
    return f"{value:#.{digits}g}".rstrip(".")

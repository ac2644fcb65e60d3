"""Detection of cells that parse but are probably wrong: misspelt labels and missing-value codes."""

import re
import unicodedata
from collections.abc import Callable, Collection, Sequence

import numpy as np

from probpde.errors import InputError, truncate_text
from probpde.numerics.arrays import Floats, Mask

# A run of nines; the limits of loggers and of 16-bit and 32-bit integers; and other negative runs of one digit.
_MISSING_CODE = re.compile(r"-?(99+(\.9+|\.25)?|[67]999|3276[78]|65535|214748364[78]|4294967295)|-(127|([1-8])\4\4+)")
# The smallest magnitude that `_MISSING_CODE` matches.
_MIN_CODE_SIZE = 99
# Codes up to this size are common as measurements, and so need more evidence.
_MAX_SHORT_CODE = 127
# Fill values and overflows, such as 1e20 and 9.9E+37, are at least this large and this many times the measurements.
_MIN_FILL_VALUE = 1e20
_MIN_FILL_RATIO = 1e6
# If all other values are zero, a number up to this size could be a concentration in SI units.
_MAX_CONCENTRATION = 1e30
# Codes that were stored as float32 differ from their decimal form by up to this fraction.
_CODE_TOLERANCE = 1e-7
# A code is further from the other values than this multiple of the widest gap between them.
_MIN_GAP_RATIO = 4
# It is also further than this fraction of its own size, so that 999 hPa among values near 1013 is a measurement.
_MIN_RELATIVE_DISTANCE = 0.1
# With fewer other values than this, their range is no evidence.
_MIN_OTHER_COUNT = 3


def reject_similar_labels(
    column: str, texts: Sequence[str], labels: Collection[str], locate: Callable[[int], str]
) -> None:
    """Raise for a text such as 'North', which a comparison with 'north' among `labels` would silently skip."""
    normalised_labels = {_normalise_label(label): label for label in labels}
    for text in dict.fromkeys(texts):
        if text and text not in labels and _normalise_label(text) in normalised_labels:
            label = normalised_labels[_normalise_label(text)]
            raise InputError(
                f"{locate(texts.index(text))}: {column} is '{truncate_text(text, 30)}', which is nearly "
                f"'{truncate_text(label, 30)}'; correct it, or name it in the test too, with = or !="
            )


def _normalise_label(label: str) -> str:
    folded = unicodedata.normalize("NFKC", label).casefold()
    return "".join(folded.split()).removesuffix(".0").rstrip(".")


def match_codes(numbers: Floats, codes: Collection[float | str]) -> Mask:
    """Return whether each number is one of the numeric `codes`."""
    is_code = np.zeros(len(numbers), dtype=bool)
    for code in codes:
        if not isinstance(code, str):
            is_code |= np.abs(numbers - code) <= _CODE_TOLERANCE * abs(code)
    return is_code


def find_outliers(numbers: Floats, is_candidate: Mask) -> Mask:
    """Return which candidates are far from all the numbers that are not candidates."""
    if not is_candidate.any():
        return is_candidate
    others = np.unique(numbers[~is_candidate & ~np.isnan(numbers)])
    if not len(others):
        return np.zeros(len(numbers), dtype=bool)
    distances_below = others[0] - numbers
    distances_above = numbers - others[-1]
    distances = np.maximum(distances_below, distances_above)
    magnitudes = np.abs(numbers)
    widest_gap = np.diff(others).max(initial=0)
    is_isolated = distances > np.maximum(_MIN_GAP_RATIO * widest_gap, _MIN_RELATIVE_DISTANCE * magnitudes)
    # A true maximum may be well above the other values, but measurements seldom jump to another sign.
    is_isolated &= (distances > np.ptp(others)) | (numbers < 0)
    is_only_negative = (numbers < -_MAX_SHORT_CODE) & (others[0] >= 0)
    return is_candidate & (is_isolated | is_only_negative)


def reject_missing_codes(column: str, numbers: Floats, locate: Callable[[int], str]) -> None:
    """Raise for a number that loggers write in place of a measurement, if it is far from the other values."""
    magnitudes = np.abs(numbers)
    is_moderate = magnitudes < _MIN_FILL_VALUE
    fill_limit = _MIN_FILL_RATIO * magnitudes.max(where=is_moderate, initial=0) or _MAX_CONCENTRATION
    # This filter avoids the regular expression for nearly all of a million distinct values.
    hundredths = 100 * np.unique(numbers[is_moderate & (magnitudes >= _MIN_CODE_SIZE)])
    is_round = np.abs(hundredths - np.round(hundredths)) <= _CODE_TOLERANCE * np.abs(hundredths)
    rounded = np.round(hundredths[is_round]) / 100
    codes = [code for code in rounded.tolist() if _MISSING_CODE.fullmatch(f"{code:.15g}")]
    is_fill = ~is_moderate & (magnitudes >= fill_limit)
    is_code = match_codes(numbers, codes) | is_fill
    if not is_code.any():
        return
    others = numbers[~is_code & ~np.isnan(numbers)]
    if len(others) < _MIN_OTHER_COUNT:
        # A failed sensor leaves nothing to compare with.
        is_outlier = is_fill | (is_code & (numbers < -_MAX_SHORT_CODE))
    elif len(np.unique(others)) < _MIN_OTHER_COUNT:
        # A schedule of one or two levels may well have 99 as another.
        is_outlier = find_outliers(numbers, is_code) & (magnitudes > _MAX_SHORT_CODE)
    else:
        is_outlier = find_outliers(numbers, is_code)
    if is_outlier.any():
        index = int(is_outlier.argmax())
        digit_count = 10 if numbers[index] % 1 == 0 else 7
        code = f"{numbers[index]:.{digit_count}g}"
        raise InputError(
            f"{locate(index)}: {column} is {code}, which is out of range and looks like a missing-value code; "
            f"list it, as in missing = [{code}], or set missing = [] if the table has no such codes"
        )

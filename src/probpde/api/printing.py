"""Printing to a stream whose encoding lacks some of the user's characters."""

import sys


class Printable:
    def __str__(self) -> str:
        """The `repr`, escaped so that `print` cannot fail on a Greek name when the output is cp1252 or ASCII."""
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        return repr(self).encode(encoding, "backslashreplace").decode(encoding)

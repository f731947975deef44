"""Everything that differs between operating systems.

`linux` and `portable` offer the same functions, and `host` is the one in use. Setting
FEEDLINE_PORTABLE=1 selects the portable one on Linux too, which is how the tests reach it.
"""

import os
import sys

from feedline.system import portable

host = portable
if sys.platform == "linux" and not os.environ.get("FEEDLINE_PORTABLE"):
    from feedline.system import linux

    if linux.usable():
        host = linux

__all__ = ["host"]

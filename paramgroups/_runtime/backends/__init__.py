"""What does the update itself: the class's own step, torch's fused kernels, or the compiled step.

A backend is given the update and this process's slices. It checks them without changing a weight or a gradient, and
returns the function that updates them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..slices import Slice
from ..update import Update

Apply = Callable[[], Any]
Backend = Callable[[Update, list[Slice]], Apply]

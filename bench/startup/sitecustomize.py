"""Makes PYTHONPATH choose the quipc that a job and its children import.

An editable installation puts a finder ahead of Python's own, and both sides of `--against` would get its package.
"""

import sys

sys.meta_path.sort(key=lambda finder: not isinstance(finder, type))

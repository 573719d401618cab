"""A safe, lasting, fast place for DSPy's Recursive Language Models to run code.

Each name is imported when it is first used, so importing the package loads neither DSPy nor an SDK.
"""

import sys

import lazy_loader

from fleet_rlm.driver.imports import when_imported
from fleet_rlm.integrations import MovedModules
from fleet_rlm.sandbox.frames import admit_frames

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# First, or a module in a package that has moved would be loaded a second time. It answers only for our old names.
sys.meta_path.insert(0, MovedModules())

when_imported("dspy", lambda dspy: admit_frames(dspy.Signature))

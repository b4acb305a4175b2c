"""Read breast tomosynthesis images, and score lesion malignancy and image quality.

TomoLens is research software, not a medical device.
"""

import lazy_loader

# The names in `__init__.pyi` load on first access, so that importing the package loads neither torch nor Qt.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

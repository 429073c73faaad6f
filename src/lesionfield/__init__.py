"""Outline and measure tumours on PET/CT and diffusion MRI. Research software, not a medical device.

import lesionfield as lf

scan = lf.read("patient-017/")
lesion = lf.segment(scan, at=(91.5, -183.5, 136.5))
lesion.measurements.volume_ml
lesion.save("out/")
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

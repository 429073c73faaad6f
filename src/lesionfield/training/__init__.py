"""Training of the default method's networks: `python -m lesionfield.training` and `adapt`.

`unet`, `onnx_io`, `replay`, `trainer`, `recipe` and `fine_tuning` need the `train` extra.
"""

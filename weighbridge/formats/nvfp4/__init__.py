"""The WUSH state dict of NVFP4 or MXFP4 weights, as a `.pt` file or a folder."""

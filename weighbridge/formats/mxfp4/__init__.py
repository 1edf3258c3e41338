"""The MXFP4 experts of gpt-oss."""

"""The representation that every format is read into and written from."""

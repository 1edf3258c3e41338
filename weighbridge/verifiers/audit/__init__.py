"""The audit: the rules that a sound checkpoint keeps, one module for each family of them."""

"""One walk through the layers, and the floating-point schemes that run on it."""

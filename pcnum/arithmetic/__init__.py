"""One walk through the layers, the floating-point schemes that run on it, and the queries that it answers."""

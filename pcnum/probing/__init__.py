"""How far a scheme is from the truth, where the error arises, and how large it could be."""

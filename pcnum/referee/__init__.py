"""How far code is from the truth, where its error arises, and how large that could be."""

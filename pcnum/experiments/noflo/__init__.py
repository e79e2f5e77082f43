"""The experiments of the NoFlo paper, and those that explain and improve on its results."""

"""The truth. These modules share nothing with the schemes but a circuit's structure and its float64 weights."""

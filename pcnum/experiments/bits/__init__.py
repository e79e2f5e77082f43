"""How few bits the published circuits need, and how near narrow formats come on an image circuit."""

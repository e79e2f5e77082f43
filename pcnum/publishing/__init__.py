"""What is made of the results for readers: the figures, the claims page, the executed notebooks and the site."""

"""One run of every notebook, and the static page that shows it."""

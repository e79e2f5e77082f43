"""The public functions that take files and frames. Each turns them into arrays, and then calls down."""

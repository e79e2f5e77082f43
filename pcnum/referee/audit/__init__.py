"""The audit: rounding or a bug, in anyone's implementation."""

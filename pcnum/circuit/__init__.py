"""What is computed: structures, leaves, layers, and evidence as arrays."""

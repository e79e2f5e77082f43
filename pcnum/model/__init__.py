"""What is computed: structures, circuits, their files and their inputs."""

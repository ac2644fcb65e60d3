"""Problem files, shape files and the archive of inputs."""

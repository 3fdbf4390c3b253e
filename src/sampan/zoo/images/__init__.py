"""Networks that classify images, and their published weights."""

"""What the code means in torch: wrappers, devices, and what a replica inherits."""

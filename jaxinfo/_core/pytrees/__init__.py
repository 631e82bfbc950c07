"""The pytree base classes, and their registration with Flax."""

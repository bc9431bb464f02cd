"""Code generators for particular hardware."""

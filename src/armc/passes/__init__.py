"""ATen-to-ATen rewrites. They know no backend."""

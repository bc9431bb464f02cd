"""ATen graphs: how they are imported, recorded, rewritten and evaluated."""

"""The TOSA IR: builder, clean-up rewrites, executor and file format."""

"""A scale and an offset for each feature of an input or output, such as pascals beside g."""

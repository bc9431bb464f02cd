"""The file formats that carry a build into firmware."""

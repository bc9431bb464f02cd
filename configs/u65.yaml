# Ethos-U65, which has the operators of the U55.
format: 1
extends: u55

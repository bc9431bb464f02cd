"""What the samples show: calibration, the error of a build, and where that error arises."""

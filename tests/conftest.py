import os

# Tests run in several processes, whose threads would only wait for one another.
os.environ.setdefault("OMP_NUM_THREADS", "1")

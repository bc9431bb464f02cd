"""The child process that decodes weights. It runs as a script and imports neither armc nor numpy, to start fast.

A job on stdin is a length and that many bytes. Its answer on stdout is a count and that many int16.
It calls the C function behind `mlw_codec.decode`, which would make a Python integer of every weight.
"""

import ctypes
import os
import struct
import sys


def serve(library: ctypes.CDLL) -> None:
    jobs, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the decoder prints
    while header := jobs.read(8):
        data = jobs.read(*struct.unpack("q", header))
        values = ctypes.c_void_p()
        count = library.mlw_decode(data, len(data), ctypes.byref(values), 0)
        answers.write(struct.pack("q", count) + ctypes.string_at(values, 2 * count))
        answers.flush()
        library.mlw_free_outbuf(values)


if __name__ == "__main__":
    serve(ctypes.CDLL(sys.argv[1]))

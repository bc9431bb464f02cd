"""The TOSA reference model, in a child process: it prints, and a bad graph can kill it."""

import os
import pickle
import subprocess
import sys


class ReferenceModel:
    child = None

    def run(self, tosa, inputs):
        if self.child is None:
            command = [sys.executable, "-P", __file__]
            self.child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            )
        try:
            pickle.dump((tosa, inputs), self.child.stdin)
            self.child.stdin.flush()
            outputs, status = pickle.load(self.child.stdout)
        except EOFError, OSError:
            self.close()
            raise AssertionError("the reference model died") from None
        assert status == "TOSA_VALID", f"the reference model says {status}"
        return outputs

    def close(self):
        if self.child:
            self.child.kill()
            self.child.communicate()
            self.child = None


def serve():
    from tosa_tools import tosa_reference_model

    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    while sys.stdin.buffer.peek(1):
        tosa, inputs = pickle.load(sys.stdin.buffer)
        try:
            outputs, status = tosa_reference_model.run(tosa, inputs, tosa_level="EIGHTK")
            pickle.dump((outputs, status.name), answers)
        except (ValueError, RuntimeError) as error:
            pickle.dump(([], str(error)), answers)
        answers.flush()


if __name__ == "__main__":
    serve()

import sys

from sb3_pendulum.cli import program

if __name__ == "__main__":
    sys.exit(program())

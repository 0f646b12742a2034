"""Create a Python 3.14 environment for the peers that need their own, such as dynamax, NumPyro and particles."""

import argparse
import shutil
import subprocess

from benchmarks.peers.environment import PEER_DIRECTORY, PEER_PYTHON, describe_peer_environment

# dynamax's E-step is five times slower on JAX 0.12. The next three are dependencies of particles.
REQUIREMENTS = ("dynamax", "jax==0.10.2", "joblib", "numba", "scikit-learn", "numpyro", "statsforecast")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("--python", default="python3.14", help="the Python 3.14 interpreter; default: %(default)s")
    interpreter = parser.parse_args().python
    if shutil.which(interpreter) is None:
        parser.error(f"{interpreter} was not found. Install Python 3.14, or pass its path as --python.")
    subprocess.run([interpreter, "-m", "venv", PEER_DIRECTORY], check=True)
    install = [PEER_PYTHON, "-m", "pip", "install", "--quiet"]
    subprocess.run([*install, *REQUIREMENTS], check=True)
    subprocess.run([*install, "--no-deps", "particles"], check=True)  # Its requirements pin an obsolete NumPy.
    print(f"{PEER_DIRECTORY}: {describe_peer_environment()}")


if __name__ == "__main__":
    main()

"""Prints the dependencies in setup.cfg, with those of the extras that are named."""

import configparser
import sys

setup = configparser.ConfigParser()
setup.read("setup.cfg")
print(setup["options"]["install_requires"])
for extra in sys.argv[1:]:
    print(setup["options.extras_require"][extra])

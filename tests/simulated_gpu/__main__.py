"""python -m tests.simulated_gpu CAPABILITY MODULE [ARGUMENT...]"""

import runpy
import sys

from tests.simulated_gpu import plug_in

_, capability, *sys.argv = sys.argv
plug_in(capability)
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)

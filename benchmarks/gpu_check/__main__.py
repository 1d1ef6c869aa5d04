import sys

from benchmarks.gpu_check.runner import main

sys.exit(main())

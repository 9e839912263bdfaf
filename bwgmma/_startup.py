"""The command handles signals once it is imported. Until then, Ctrl-C should end it without a traceback."""

import os
import signal
import sys

_is_the_command = os.path.basename(sys.argv[0]) == "bwgmma" or sys.orig_argv[1:3] == ["-m", "bwgmma"]
if _is_the_command and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, signal.SIG_DFL)

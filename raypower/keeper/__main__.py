"""`python -m raypower.keeper FOLDER`: how an agent starts its keeper."""

import sys
from pathlib import Path

from raypower.keeper.journal import JournalError
from raypower.keeper.launch import leave_running

try:
    leave_running(Path(sys.argv[1]))
except (JournalError, OSError) as error:
    sys.exit(str(error))

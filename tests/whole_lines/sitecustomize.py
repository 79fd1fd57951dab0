"""Run at start-up by each Python that a test launches.

Launchers run their ranks unbuffered, and then one `print` or traceback is many writes. The ranks share a pipe, so
their words would mix. With this each line is one write.
"""

import sys

for stream in (sys.stdout, sys.stderr):
    stream.reconfigure(line_buffering=True, write_through=False)

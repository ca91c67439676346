import subprocess
import sys

PROGRAM = """
import logging
from oarlock.cli.logs import start_logging

start_logging("text")
for message in ("ExecuteBatchError raised in core by servicer method [%s]", "Unexpected [%s] raised"):
    logging.getLogger("grpc._cython.cygrpc").error(message, "x")
"""


def test_a_caller_that_leaves_as_its_reply_is_sent_is_not_logged_as_an_error():
    logged = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True).stderr
    assert logged == "Unexpected [x] raised\n"

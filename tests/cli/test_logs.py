import subprocess
import sys

PROGRAM = """
import logging
from oarlock.cli.logs import start_logging

start_logging("text")
for message in ("ExecuteBatchError raised in core by servicer method [%s]", "Unexpected [%s] raised"):
    logging.getLogger("grpc._cython.cygrpc").error(message, "x")
"""
FLOOD = """
import logging, sys
from oarlock.cli.logs import flush_log, start_logging

start_logging("text")
for _ in range(12_000):
    logging.warning("x" * 100)
print(flush=True)
sys.stdin.read()
flush_log()
logging.warning("The last")
"""


def test_a_log_that_is_not_read_holds_nothing_up_and_says_what_it_lost():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", FLOOD], text=True, **pipes) as process:
        assert process.stdout.readline()
        lines = process.communicate()[1].splitlines()
    dropped = sum(int(line.split()[0]) for line in lines if "dropped" in line)
    assert dropped and lines.count("x" * 100) + dropped == 12_000 and lines[-1] == "The last"


def test_a_caller_that_leaves_as_its_reply_is_sent_is_not_logged_as_an_error():
    logged = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True).stderr
    assert logged == "Unexpected [x] raised\n"

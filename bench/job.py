"""The process of one job of `bench/run`. It gets its orders from `turns`, over the connection that it is given."""

import importlib
import os
import resource
import sys
import time
import traceback
from multiprocessing.connection import Connection

from table import Row

READY = "ready"


class Turn:
    """Waits until the job has the GPU to itself, and keeps a clock that stands still meanwhile."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._waited, self._has_come = connection, 0.0, False

    def take(self) -> None:
        if not self._has_come:
            start = time.perf_counter()
            self._connection.send(READY)
            self._connection.recv()
            self._waited, self._has_come = time.perf_counter() - start, True

    def seconds(self) -> float:
        return time.perf_counter() - self._waited


def processor_seconds() -> float:
    """Those of this process and of its children that have ended."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def _work(connection: Connection) -> Row:
    orders = connection.recv()
    if package := orders.pop("first_import"):
        importlib.import_module(package)
    from measure import Orders, measure

    return measure(Orders(**orders), Turn(connection))


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    try:
        row = _work(connection)
    except Exception as error:
        traceback.print_exc()
        row = {"error": f"{type(error).__name__}: {error}", "lacked_memory": "memory" in str(error).lower()}
    sys.stdout.flush()
    connection.send(row)


if __name__ == "__main__":
    main()

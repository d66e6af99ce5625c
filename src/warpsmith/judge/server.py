"""The fork server: it imports torch once, so that every job starts warm.

It must neither start CUDA nor run a parallel operator, since neither survives a fork.
"""

import gc
import json
import os
import signal
import socket
import sys
import traceback


def serve(requests: socket.socket) -> None:
    """Forks a supervisor for each request, until nobody is left who could send one."""
    gc.disable()  # Collections take a fifth of torch's import.
    import cuda.bindings.driver  # noqa: F401 (so that no job waits for it)

    from warpsmith.judge.process import supervisor, task
    from warpsmith.judge.referee import main as referee
    from warpsmith.judge.worker import main as worker

    entries = {"referee": referee.main, "worker": worker.main, "task": task.main}
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the supervisors.
    gc.freeze()  # A child's collections then leave these pages shared.
    gc.enable()
    while True:
        message, fds, _, _ = socket.recv_fds(requests, 1 << 16, 3)
        if not message:
            return
        if os.fork() == 0:
            try:
                requests.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                request = json.loads(message)
                os.environ.update(request["environment"])
                for fd in fds:
                    os.set_inheritable(fd, False)
                sockets = (socket.socket(fileno=fd) for fd in fds)
                supervisor.guard(entries[request["role"]], request["memory_limit"], *sockets)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        for fd in fds:
            os.close(fd)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)

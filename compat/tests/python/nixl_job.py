"""Two NIXL agents in two processes: writes and reads of a few large pieces and of many small ones."""

import multiprocessing
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from nixl_cu12 import nixl_agent, nixl_agent_config
from numpy.typing import NDArray

LENGTH = 8 << 20
SHAPES = [(1, 8), (10_000, 64), (100, 4096), (2, LENGTH // 2)]


def report_libraries() -> None:
    lines = Path("/proc/self/maps").read_text().splitlines()
    print("mapped:", *sorted({line.split()[-1] for line in lines if "/lib" in line}), flush=True)


def pattern(seed: int) -> NDArray[np.uint8]:
    return np.random.default_rng(seed).integers(1, 256, LENGTH, np.uint8)


def start(name: str, pipe: Connection) -> tuple[Any, NDArray[np.uint8], int]:
    """Gives an agent that knows its peer, its memory, and the address of the peer's."""
    agent = nixl_agent(name, nixl_agent_config(backends=["UCX"]))
    memory = np.zeros(LENGTH, np.uint8)
    agent.register_memory([(memory.ctypes.data, LENGTH, 0, "")], "DRAM")
    pipe.send((agent.get_agent_metadata(), memory.ctypes.data))
    metadata, address = pipe.recv()
    agent.add_remote_agent(metadata)
    return agent, memory, address


def target(pipe: Connection) -> None:
    agent, memory, _ = start("target", pipe)
    for seed, (count, size) in enumerate(SHAPES):
        while not agent.check_remote_xfer_done("initiator", b"WRITE"):
            time.sleep(0.001)
        assert np.array_equal(memory[: count * size], pattern(seed)[: count * size])
        memory[:] = pattern(100 + seed)
        pipe.send("filled")
    pipe.recv()
    report_libraries()


def main() -> None:
    spawner = multiprocessing.get_context("spawn")
    pipe, other_end = spawner.Pipe()
    peer = spawner.Process(target=target, args=(other_end,), daemon=True)
    peer.start()
    other_end.close()
    agent, memory, address = start("initiator", pipe)

    def transfer(operation: str, count: int, size: int) -> None:
        local, remote = (
            agent.get_xfer_descs([(first + n * size, size, 0) for n in range(count)], "DRAM")
            for first in (memory.ctypes.data, address)
        )
        handle = agent.initialize_xfer(operation, local, remote, "target", operation.encode())
        state = agent.transfer(handle)
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        assert state == "DONE", state
        agent.release_xfer_handle(handle)

    for seed, (count, size) in enumerate(SHAPES):
        memory[:] = pattern(seed)
        transfer("WRITE", count, size)
        pipe.recv()
        transfer("READ", count, size)
        assert np.array_equal(memory[: count * size], pattern(100 + seed)[: count * size])
    report_libraries()
    pipe.send("done")
    peer.join()
    assert peer.exitcode == 0


if __name__ == "__main__":
    main()

"""A call to the pool that a CUDA graph can capture.

The GPU writes a layer's tokens to a mailbox in host memory, raises a flag and waits for another.
A relay process sees the flag, calls the pool and writes the sum back. It is a process because a
thread would share the frontend's GIL: it would be slow to answer, and would deadlock with any
call that holds the GIL while it waits for the GPU.
"""

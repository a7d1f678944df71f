"""What the engine needs from the machine: the cache, scratch files, the CPU and child processes."""

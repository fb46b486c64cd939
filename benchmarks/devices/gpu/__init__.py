"""The benchmark on a GPU, where contenders compile side by side and are timed one at a time."""

"""The benchmark on a CPU, where the contenders of a row take turns in one process."""

"""A GPU, as the harness sees it."""

from benchmarks.devices.gpu import goals, groups, rows, timer
from benchmarks.harness.device import Device

GPU = Device("an H100", rows.all_rows, groups.GROUPS, timer.GpuTimer, goals.goals, goals.columns)

"""A CPU, as the harness sees it."""

from benchmarks.devices.cpu import goals, groups, rows, timer
from benchmarks.harness.device import Device

CPU = Device("a CPU", rows.all_rows, groups.GROUPS, timer.CpuTimer, goals.goals, goals.columns)

"""The keeper: the only code that touches a device, in a process that outlives Ray's."""

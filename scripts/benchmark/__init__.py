"""Every path that users call, timed beside its best peer."""

"""The operations that layers call. One file each: reference, rivals, launch shapes and probe."""

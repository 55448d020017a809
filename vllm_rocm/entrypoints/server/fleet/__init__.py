"""Several replicas on one machine, behind one router."""

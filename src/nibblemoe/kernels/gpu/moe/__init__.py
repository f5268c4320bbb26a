"""Routing, sorting and combining, and the schedules that make layers of those and the GEMMs."""

"""Devices and processes: meshes, hosts, and stopping together."""

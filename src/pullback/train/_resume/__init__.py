"""Snapshots: what they hold, when they are taken, and how a run goes on from one."""

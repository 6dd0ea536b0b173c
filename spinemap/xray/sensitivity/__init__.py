"""Sensitivity analysis: the measurements that each review flag of a radiograph could move beyond their uncertainty."""

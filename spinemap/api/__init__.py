"""The Python front end: the functions for one image, and the results that they return."""

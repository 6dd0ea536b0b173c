"""The method of Mehmood et al. (2017): Canny edges, a generalised Hough transform, and clustering."""

"""Ray Data, Ray Train and Ray Tune. No other package imports Ray, and this one only when it has to."""

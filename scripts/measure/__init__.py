"""Measuring tools of the scripts beside this package, which `oarlock bench` does not use."""

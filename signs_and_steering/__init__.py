"""The library behind the scripts. No module in this package imports a script."""

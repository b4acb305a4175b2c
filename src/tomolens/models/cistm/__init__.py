"""The collection input based support tensor machine, and the three KSTMs that it is compared with."""

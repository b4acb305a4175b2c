"""Parsing and writing of lesion tables (CSV and .xlsx). Duke's conventions are in `io.duke`."""

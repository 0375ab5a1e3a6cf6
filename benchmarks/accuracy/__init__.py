"""The error of dmlx's defaults beside default CatBoost's, on real tables.

``tables`` lists the tables and their two halves, ``models`` fits and scores each library, and ``command`` reports.
Defaults are chosen on the tuning half alone. The held-out half is only reported.
"""

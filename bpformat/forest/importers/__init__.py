"""Importers for fitted scikit-learn, XGBoost and LightGBM models."""

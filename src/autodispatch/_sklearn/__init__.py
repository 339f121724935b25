"""The insides of the scikit-learn estimators."""

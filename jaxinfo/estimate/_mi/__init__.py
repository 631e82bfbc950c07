"""The estimators of mutual information, and the choice among them."""

"""Plot the MI between tumor measurements, and select the five most informative of the diagnosis."""

import matplotlib.pyplot as plt
from sklearn import datasets

import jaxinfo as ji

cancer = datasets.load_breast_cancer()
diagnosis = cancer.target_names[cancer.target]
scores = ji.estimate.mutual_information_scores(cancer.data, diagnosis)
print("Best one by one:", cancer.feature_names[(-scores).argsort()[:5]].tolist())
print(
    "Best together:  ",
    cancer.feature_names[ji.estimate.select_features(cancer.data, diagnosis, 5)].tolist(),
)

figure, ax = plt.subplots(figsize=(7, 6), layout="constrained")
matrix = ji.estimate.mutual_information_matrix(cancer.data[:, :10])
ji.plot.mutual_information_matrix(matrix, cancer.feature_names[:10], ax=ax)
figure.savefig("select_features.png", dpi=90)
